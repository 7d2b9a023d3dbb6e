package main

func Example() {
	main()
	// Output: 6 outputs in 36864 bytes; no plan has fewer than 36864
}
