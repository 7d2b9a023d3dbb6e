package pool

import (
	"math/bits"
	"sync/atomic"

	"github.com/nearmem/nearmem/internal/percpu"
)

// A stock is the free slots that one P or one [Cache] keeps. The fast path inlines
// its methods, which is why it is not generic: each would load a dictionary.
type stock struct {
	_         [64]byte
	gate      percpu.Gate // guards everything below but closed
	requested int64       // allocated less freed here, so it may be negative

	bins         [single + 1]bin
	singleAllocs [64]int64 // by sizeBucket

	closed bool // under the pool's lock
	_      [64]byte
}

// A bin is a stack of free slots of one class.
type bin struct {
	slots  []*slot // made on first use, and never grown
	allocs int64
}

// shards are the stocks of the Ps, by id.
type shards [1024]atomic.Pointer[stock]

func (s *shards) of(id int) *stock {
	if uint(id) < uint(len(s)) {
		return s[id].Load()
	}
	return nil
}

func sizeBucket(size int64) int { return bits.Len64(uint64(size-1)) & 63 }

func (c *stock) pop(class uint8) (r *slot) {
	b := &c.bins[class&single]
	if i := len(b.slots) - 1; i >= 0 {
		r, b.slots = b.slots[i], b.slots[:i]
		b.allocs++
	}
	return r
}

// popSingle takes the last freed single slot, if it held n bytes. Only that one
// is tried: reusing an older one would get in the way of merging.
func (c *stock) popSingle(n int64) (r *slot) {
	b := &c.bins[single]
	if i := len(b.slots) - 1; i >= 0 && b.slots[i].size == ^n {
		r, b.slots = b.slots[i], b.slots[:i]
		c.singleAllocs[sizeBucket(n)]++
	}
	return r
}

// hand makes a slot a live slice of n bytes, and returns its handle's state.
func (c *stock) hand(r *slot, n int64) uint64 {
	r.size = n
	c.requested += n
	return r.state.Load()
}

// push frees a slot into its bin, unless that is full or the slot is not in the
// given state: the handle is stale, or there is a note.
func (c *stock) push(r *slot, state uint64) bool {
	b := &c.bins[state&single]
	// The swap is the one atomic instruction of an Alloc and Free. It is what
	// lets only one of two racing frees win.
	if i := len(b.slots); i < cap(b.slots) && r.state.CompareAndSwap(state, state+generation) {
		b.slots = b.slots[:i+1]
		b.slots[i] = r
		c.requested -= r.size
		r.size = ^r.size
		return true
	}
	return false
}

// leave undoes [Pool.enter], or the fast path's own pinning and entering.
func (c *stock) leave() {
	c.gate.Leave()
	percpu.Unpin()
}
