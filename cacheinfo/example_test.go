package cacheinfo_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/cacheinfo"
	"github.com/nearmem/nearmem/topology"
)

func Example() {
	m, err := topology.Synthetic("core:4") // Or topology.Probe.
	if err != nil {
		log.Fatal(err)
	}
	c := cacheinfo.Of(m)
	fmt.Println("step", c.Step, "and 1024 floats take a stride of", c.Stride(4096))
	// Output: step 64 and 1024 floats take a stride of 4160
}
