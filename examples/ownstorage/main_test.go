package main

func Example() {
	main()
	// Output:
	// 5 bytes, on a sector: true
	// 6 bytes, on a sector: true
	// chunks: 1
}
