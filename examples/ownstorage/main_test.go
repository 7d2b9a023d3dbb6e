package main

func Example() {
	main()
	// Output:
	// 5 bytes at offset 32256
	// 6 bytes at offset 31744
	// chunks: 1
}
