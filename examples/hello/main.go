// Hello is the program in the README.
package main

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/numa"
)

func main() {
	a, err := alloc.New(alloc.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer a.Close()
	x, err := alloc.Make[float32](a, 1<<20) // Zeroed, resident, and on this CPU's node.
	if err != nil {
		log.Fatal(err)
	}
	defer x.Free()
	fmt.Println(numa.Where(x.Bytes())) // 4 MiB on node 0 (source move_pages) <nil>
}
