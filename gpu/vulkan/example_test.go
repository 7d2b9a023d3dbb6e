package vulkan_test

import (
	"errors"
	"fmt"
	"log"

	"github.com/nearmem/nearmem/gpu"
	"github.com/nearmem/nearmem/gpu/vulkan"
)

func ExampleOpen() {
	d, err := vulkan.Open(vulkan.Options{}) // The first device, discrete if there is one.
	switch {
	case errors.Is(err, vulkan.ErrNoDevice):
		// Carry on with the CPU.
	case err != nil:
		log.Fatal(err)
	default:
		defer d.Close()
		b, err := d.Alloc(gpu.DeviceLocal, 1<<20)
		if err != nil {
			log.Fatal(err)
		}
		defer b.Free()
	}
	fmt.Println("ready")
	// Output: ready
}
