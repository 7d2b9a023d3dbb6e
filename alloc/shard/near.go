package shard

import (
	"sync"

	"github.com/nearmem/nearmem/internal/parallel"
	"github.com/nearmem/nearmem/numa"
	"github.com/nearmem/nearmem/topology"
)

// writers are threads pinned near areas that were placed by first touch.
// Automatic NUMA balancing moves such pages to whichever node uses them, so
// loading them from anywhere else would undo their placement.
type writers struct {
	calls map[*area]chan func()
	wg    sync.WaitGroup
}

func (p *Plan) startWriters() *writers {
	w := &writers{calls: map[*area]chan func(){}}
	for _, a := range p.areas {
		var cpus topology.Set
		for _, d := range p.domains {
			if d.Nodes == a.nodes {
				cpus = cpus.Union(d.CPUs)
			}
		}
		if cpus.Empty() || a.heap.Placement().Mechanism != numa.FirstTouch {
			continue
		}
		calls := make(chan func())
		serve := func() {
			for call := range calls {
				call()
			}
		}
		for range min(parallel.Width(), cpus.Len()) {
			w.wg.Go(func() {
				if numa.RunOn(cpus, serve) != nil {
					serve() // Unpinned, it is only less sure.
				}
			})
		}
		w.calls[a] = calls
	}
	return w
}

// near calls write, which writes to the area, on one of its threads if it has any.
func (w *writers) near(a *area, write func()) {
	calls := w.calls[a]
	if calls == nil {
		write()
		return
	}
	raised := make(chan any)
	calls <- func() {
		defer func() { raised <- recover() }()
		write()
	}
	if value := <-raised; value != nil {
		panic(value)
	}
}

func (w *writers) stop() {
	for _, calls := range w.calls {
		close(calls)
	}
	w.wg.Wait()
}
