package numa_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/numa"
	"github.com/nearmem/nearmem/topology"
)

func Example() {
	m, err := topology.Probe()
	if err != nil {
		log.Fatal(err)
	}
	node := m.LocalNode(m.AllowedCPUs.First())
	r, err := numa.Reserve(m, numa.On(node), 1<<20, numa.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer r.Close()
	if err := r.Commit(0, 1<<20); err != nil { // A full node is an error here.
		log.Fatal(err)
	}
	where, err := numa.Where(r.Bytes())
	fmt.Println("bytes on other nodes:", 1<<20-where.Nodes[node]-where.Unknown, err)
	// Output: bytes on other nodes: 0 <nil>
}
