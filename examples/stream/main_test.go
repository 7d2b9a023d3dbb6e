package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/gputest"
)

func Example() {
	f, err := os.CreateTemp("", "weights")
	if err != nil {
		log.Fatal(err)
	}
	defer os.Remove(f.Name())
	d, sim, err := gputest.New(gputest.Discrete(), gpu.Options{})
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(errors.Join(f.Truncate(20<<20), f.Close(), stream(context.Background(), d, f.Name()), d.Close(), sim.Err()))
	// Output:
	// 20971520 bytes read, 20971520 of them staged, in 3 submits
	// <nil>
}
