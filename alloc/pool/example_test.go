package pool_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/alloc/pool"
)

func Example() {
	// A chunk here is a Go slice. It could as well be a device pointer.
	p, err := pool.New(pool.Storage[*[]byte]{
		Alloc: func(r pool.Request) (*[]byte, error) { return new(make([]byte, r.Size)), nil },
		Free:  func(*[]byte) error { return nil },
	}, pool.Options{Limit: 64 << 20})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()

	s, err := p.Alloc(1000)
	if err != nil {
		log.Fatal(err)
	}
	chunk, offset, size := s.Range()
	clear((*chunk)[offset : offset+size])

	inFlight, err := s.Retain()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(s.Free(), p.Stats().Total.Requested)
	fmt.Println(inFlight.Release(), p.Stats().Total.Requested)
	// Output:
	// <nil> 1000
	// <nil> 0
}
