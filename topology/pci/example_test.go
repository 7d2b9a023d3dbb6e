package pci_test

import (
	"fmt"
	"log"
	"testing/fstest"

	"github.com/nearmem/nearmem/topology"
	"github.com/nearmem/nearmem/topology/pci"
)

func ExampleList() {
	m, err := topology.ProbeFS(fstest.MapFS{ // Or topology.Probe.
		"sys/devices/system/cpu/online":          {Data: []byte("0-7")},
		"sys/bus/pci/devices/0000:3b:00.0/class": {Data: []byte("0x030200")},
	})
	if err != nil {
		log.Fatal(err)
	}
	for _, d := range pci.List(m) {
		fmt.Println(d.Kind, d.Address, "is on node", d.Node, "with CPUs", d.CPUs)
	}
	// Output: gpu 0000:3b:00.0 is on node 0 with CPUs 0-7
}
