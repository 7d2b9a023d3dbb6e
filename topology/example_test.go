package topology_test

import (
	"fmt"
	"log"

	"github.com/nearmem/nearmem/topology"
)

func Example() {
	m, err := topology.Synthetic("package:2 node:2 core:8 thread:2") // Or topology.Probe.
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(m.Workers(), "workers; CPU 40 is near node", m.LocalNode(40))
	for _, d := range m.Domains(topology.ByPackage) {
		fmt.Println("CPUs", d.CPUs, "use nodes", d.Nodes)
	}
	// Output:
	// 32 workers; CPU 40 is near node 2
	// CPUs 0-31 use nodes 0-1
	// CPUs 32-63 use nodes 2-3
}

func ExampleMachine_Partition() {
	m, err := topology.Synthetic("node:2 l3:2 core:4")
	if err != nil {
		log.Fatal(err)
	}
	replicas, err := m.Partition(4)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("replica 3 gets CPUs", replicas[3].AllowedCPUs, "and node", replicas[3].AllowedNodes)
	// Output: replica 3 gets CPUs 12-15 and node 1
}
