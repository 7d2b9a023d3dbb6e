package gputest_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/gputest"
)

func Example() {
	d, sim, err := gputest.New(gputest.Mobile(), gpu.Options{})
	if err != nil {
		log.Fatal(err)
	}
	sim.Inject(gputest.Faults{NoMemory: true})
	_, err = d.Alloc(gpu.DeviceLocal, 1<<20)
	fmt.Println(errors.Is(err, gpu.ErrNoMemory))
	fmt.Println(d.Close(), sim.Err(), sim.Counts().Live) // No leak, and no broken rule.
	// Output:
	// true
	// <nil> <nil> 0
}
