package alloc_test

import (
	"errors"
	"expvar"
	"fmt"
	"log"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/numa"
)

func Example() {
	a, err := alloc.New(alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()

	x, err := alloc.Make[float32](a, 4) // Zeroed, and on the caller's node.
	if err != nil {
		log.Fatal(err)
	}
	x.Data()[1] = 2.5
	fmt.Println(x.Data(), x.Free())
	fmt.Println(errors.Is(x.Free(), alloc.ErrFreed))
	// Output:
	// [0 2.5 0 0] <nil>
	// true
}

func ExampleArena() {
	a, err := alloc.New(alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	arena, err := alloc.NewArena(a, 1<<20)
	if err != nil {
		log.Fatal(err)
	}
	defer arena.Close()

	for token := range 2 {
		arena.Reset()
		scores, err := alloc.Take[float32](arena, token+1)
		fmt.Println(len(scores), err)
	}
	// Output:
	// 1 <nil>
	// 2 <nil>
}

func ExampleGrowable() {
	a, err := alloc.New(alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	heap, err := a.Heap(numa.Policy{})
	if err != nil {
		log.Fatal(err)
	}
	kv, err := heap.NewGrowable(1 << 30) // Address space for the longest context.
	if err != nil {
		log.Fatal(err)
	}
	defer kv.Close()

	fmt.Println(kv.Resize(100), len(kv.Bytes()))
	first := &kv.Bytes()[0]
	fmt.Println(kv.Resize(8<<20), first == &kv.Bytes()[0])
	// Output:
	// <nil> 100
	// <nil> true
}

func ExampleAllocator_Stats() {
	a, err := alloc.New(alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	stats := expvar.Func(func() any { return a.Stats() }) // For expvar.Publish.
	fmt.Println(stats.String()[:15])
	// Output: {"Committed":0,
}
