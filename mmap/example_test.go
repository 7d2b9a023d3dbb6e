package mmap_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/mmap"
)

func Example() {
	r, err := mmap.Reserve(1<<30, mmap.Options{}) // Address space only.
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()
	if err := r.Commit(0, 2<<20); err != nil {
		log.Fatal(err)
	}
	copy(r.Bytes(), "committed")
	fmt.Println(r.Committed()>>20, "of", len(r.Bytes())>>20, "MiB")
	// Output: 2 of 1024 MiB
}
