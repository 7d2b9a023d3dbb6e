package alloc

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"

	"github.com/nearmem/nearmem/alloc/pool"
	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/mmap"
	"github.com/nearmem/nearmem/numa"
)

// A chunk is what a heap's pool cuts up.
type chunk struct {
	heap      *Heap
	mem       []byte
	region    *numa.Region // nil for Go memory
	dedicated bool
	charged   int64      // against the budgets
	check     *checked   // in the checked mode
	moving    sync.Mutex // gives one Block.Move the region to itself
}

// A budget counts committed bytes against a limit.
type budget struct {
	owner      string
	limit      int64        // or 0
	taken      atomic.Int64 // with commits in progress, which may yet fail
	used, peak atomic.Int64
}

func (b *budget) take(n int64) error {
	for {
		used := b.taken.Load()
		if b.limit > 0 && n > b.limit-used {
			return fmt.Errorf("%w: %s more would pass the %s's limit of %s, of which %s is taken; free some or raise the limit",
				ErrNoMemory, units.Bytes(n), b.owner, units.Bytes(b.limit), units.Bytes(used))
		}
		if b.taken.CompareAndSwap(used, used+n) {
			return nil
		}
	}
}

// settle ends a take, of which n bytes were committed.
func (b *budget) settle(taken, n int64) {
	b.taken.Add(n - taken)
	for used, peak := b.used.Add(n), b.peak.Load(); used > peak && !b.peak.CompareAndSwap(peak, used); {
		peak = b.peak.Load()
	}
}

// charge counts n bytes against the heap's and the allocator's limits, provided
// that get succeeds in committing them.
func (h *Heap) charge(n int64, get func() error) error {
	if err := h.budget.take(n); err != nil {
		return err
	}
	if err := h.a.budget.take(n); err != nil {
		h.budget.settle(n, 0)
		return err
	}
	if err := get(); err != nil {
		h.settle(n, 0)
		return err
	}
	h.settle(n, n)
	if l := h.a.locals; l != nil {
		l.epoch.Add(1)
	}
	return nil
}

func (h *Heap) settle(taken, n int64) {
	h.budget.settle(taken, n)
	h.a.budget.settle(taken, n)
}

func (h *Heap) refund(n int64) { h.settle(0, -n) }

func (h *Heap) reserve(size, align int) (*numa.Region, error) {
	return numa.Reserve(h.a.opt.Machine, h.opt.Policy, max(size, 1), numa.Options{
		Options: mmap.Options{Align: align, Pages: h.opt.Pages, RequirePages: h.opt.RequirePages, Lock: h.opt.Lock},
		NoBind:  h.a.opt.NoBind,
	})
}

// commit commits part of one of the heap's regions, which the caller has to itself.
func (h *Heap) commit(r *numa.Region, off, n int) error {
	return h.account(r, h.opt.Policy, func() error { return r.Commit(off, n) })
}

// account runs place, which puts pages of r under p, and counts what did not go as asked.
func (h *Heap) account(r *numa.Region, p numa.Policy, place func() error) error {
	before := r.Placement()
	err := place()
	after := r.Placement()
	spilled, demoted := after.Spilled-before.Spilled, after.Demoted-before.Demoted
	h.mu.Lock()
	h.placement.Spilled += spilled
	h.placement.Demoted += demoted
	h.mu.Unlock()
	if spilled > 0 {
		h.a.opt.Logger.Warn("alloc: spilled to another node", "policy", p, "bytes", spilled)
	}
	if demoted > 0 {
		h.a.opt.Logger.Warn("alloc: falling back to smaller pages", "policy", p, "asked", h.opt.Pages, "bytes", demoted)
	}
	return err
}

// cost is the most that committing n bytes from the start of a page takes.
func (h *Heap) cost(n int64) int64 {
	if pages := h.placement.Pages; pages == mmap.Huge2M || pages == mmap.Huge1G {
		return units.RoundUp(n, int64(pages.Size()))
	}
	return pageBytes(n)
}

func pageBytes(n int64) int64 { return units.RoundUp(n, int64(sys.PageSize())) }

func (h *Heap) mappedStorage() pool.Storage[*chunk] {
	return pool.Storage[*chunk]{
		Alloc: func(r pool.Request) (*chunk, error) {
			region, err := h.reserve(int(r.Size), int(r.Align))
			if err != nil {
				return nil, err
			}
			return h.adopt(&chunk{mem: region.Bytes(), region: region, dedicated: r.Dedicated}), nil
		},
		Commit: func(c *chunk, off, n int64) error {
			err := h.charge(h.cost(n), func() error { return h.commit(c.region, int(off), int(n)) })
			if err == nil {
				c.charged += h.cost(n)
			}
			return err
		},
		Release: func(c *chunk, off, n int64) error {
			err := c.region.Release(int(off), int(n))
			if err == nil {
				c.charged -= h.cost(n)
				h.refund(h.cost(n))
			}
			return err
		},
		Free: h.disown, Zero: zero, Unit: int64(h.unit), Align: int64(mmap.Transparent.Size()),
	}
}

// goStorage gives memory that the race detector can see.
func (h *Heap) goStorage() pool.Storage[*chunk] {
	return pool.Storage[*chunk]{
		Alloc: func(r pool.Request) (*chunk, error) {
			c := &chunk{charged: r.Size, dedicated: r.Dedicated}
			err := h.charge(r.Size, func() error {
				// A make that fails ends the process.
				if room := h.a.opt.Machine.Memory().Available; r.Size+r.Align > int64(min(uint64(room), math.MaxInt32<<5)) {
					return fmt.Errorf("%w: too large for Go memory under the race detector; set Options.AlwaysMap", ErrNoMemory)
				}
				mem := make([]byte, r.Size+r.Align)
				c.mem = mem[-int64(sys.Addr(mem))&(r.Align-1):][:r.Size]
				return nil
			})
			if err != nil {
				return nil, err
			}
			return h.adopt(c), nil
		},
		Free: h.disown, Zero: zero, Align: int64(max(sys.PageSize(), h.a.Quantum())),
	}
}

func (h *Heap) adopt(c *chunk) *chunk {
	h.mu.Lock()
	defer h.mu.Unlock()
	c.heap, h.chunks[c] = h, struct{}{}
	return c
}

func (h *Heap) disown(c *chunk) error {
	defer h.refund(c.charged)
	h.mu.Lock()
	delete(h.chunks, c)
	h.mu.Unlock()
	if c.region == nil {
		return nil
	}
	return c.region.Close()
}

func zero(c *chunk, off, n int64) error {
	wipe(c.mem[off : off+n])
	return nil
}

// wipe clears b in pieces, because clear cannot be preempted and would hold up
// the garbage collector.
func wipe(b []byte) {
	for len(b) > 0 {
		n := min(len(b), 256*units.KiB)
		clear(b[:n])
		b = b[n:]
	}
}
