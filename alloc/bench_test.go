package alloc_test

import (
	"testing"

	"github.com/nearmem/nearmem/alloc"
	"github.com/nearmem/nearmem/numa"
)

// These are for profiling. The bench module has the peers.

func BenchmarkPair(b *testing.B) {
	a := open(b, alloc.Options{})
	for range b.N {
		if block, err := a.Alloc(4096); err != nil || block.Free() != nil {
			b.Fatal(err)
		}
	}
}

func BenchmarkCachePair(b *testing.B) {
	c := must(open(b, alloc.Options{}).Heap(numa.Policy{})).NewCache()
	for range b.N {
		if block, err := c.Alloc(4096); err != nil || c.Free(block) != nil {
			b.Fatal(err)
		}
	}
}
