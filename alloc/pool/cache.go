package pool

import (
	"math/bits"
	"slices"

	"github.com/nearmem/nearmem/internal/percpu"
)

// A Cache is one goroutine's own stock of free slices, which saves it the cost
// of finding its P's. It holds up to 256 KiB of each size class and the last
// few larger slices. The pool empties it when memory runs short or stays idle.
//
// Only one goroutine at a time may use a Cache. Its slices are the pool's, and
// may be freed anywhere.
type Cache[C comparable] struct {
	_    [64]byte
	gate percpu.Gate // guards everything below but pool and closed
	pool *Pool[C]
	bins []bin[C]

	requested int64 // allocated less freed here, so it may be negative

	large       [4]ref[C]
	nLarge      int
	largeAllocs [64]int64 // by sizeBucket

	closed bool // under the pool's lock
	_      [64]byte
}

// A bin is a stack of free slots of one class.
type bin[C comparable] struct {
	n      int
	allocs int64
	refs   []ref[C]
}

func sizeBucket(size int64) int { return bits.Len64(uint64(size-1)) & 63 }

// NewCache returns an empty cache. Close it when done.
func (p *Pool[C]) NewCache() *Cache[C] {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.newCache()
}

func (p *Pool[C]) newCache() *Cache[C] {
	c := &Cache[C]{pool: p, bins: make([]bin[C], len(p.classes))}
	p.caches = append(p.caches, c)
	return c
}

// Close returns the cache's stock to the pool. Later calls go to the pool itself.
func (c *Cache[C]) Close() {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.closed {
		c.closed = true
		c.gate.Shut() // The caller is the owner, so nobody is inside.
		p.collect(c)
		p.flush(c)
		p.caches = slices.DeleteFunc(p.caches, func(other *Cache[C]) bool { return other == c })
	}
}

// The four functions that follow are the fast path. They repeat each other
// because the compiler will not inline what they share, and a call costs a
// tenth of their time.

// Alloc returns a slice of n bytes with unspecified contents.
func (p *Pool[C]) Alloc(n int64) (Slice[C], error) {
	id := percpu.Pin()
	if shards := *p.shards.Load(); uint(id) < uint(len(shards)) {
		if c := shards[id]; c.gate.Enter() {
			var r ref[C]
			if uint64(n) < p.classLimit {
				r = c.bins[p.classFor(n)].pop()
			} else {
				r = c.popLarge(p.round(n))
			}
			if r.slot != nil {
				r.slot.size = n
				c.requested += n
				s := Slice[C]{r, r.slot.state.Load()}
				c.gate.Leave()
				percpu.Unpin()
				return s, nil
			}
			c.gate.Leave()
		}
	}
	percpu.Unpin()
	return p.allocSlow(nil, &Request{Size: n})
}

// Alloc is [Pool.Alloc] from the cache's own stock.
func (c *Cache[C]) Alloc(n int64) (Slice[C], error) {
	p := c.pool
	if c.gate.Enter() {
		var r ref[C]
		if uint64(n) < p.classLimit {
			r = c.bins[p.classFor(n)].pop()
		} else {
			r = c.popLarge(p.round(n))
		}
		if r.slot != nil {
			r.slot.size = n
			c.requested += n
			s := Slice[C]{r, r.slot.state.Load()}
			c.gate.Leave()
			return s, nil
		}
		c.gate.Leave()
	}
	return p.allocSlow(c, &Request{Size: n})
}

// Free ends the slice. Its memory is reused once every [Hold] on it is released.
func (s Slice[C]) Free() error {
	if s.span == nil {
		return errZeroSlice
	}
	p := s.span.pool
	id := percpu.Pin()
	if shards := *p.shards.Load(); uint(id) < uint(len(shards)) {
		if c := shards[id]; c.gate.Enter() {
			// The swap is the one atomic instruction of an Alloc and Free. It is
			// what lets only one of two racing frees win.
			if n, refs := c.stack(s.span.class); *n < len(refs) && s.slot.state.CompareAndSwap(s.gen, s.gen+generation) {
				refs[*n] = s.ref
				*n++
				c.requested -= s.slot.size
				s.slot.size = unused
				c.gate.Leave()
				percpu.Unpin()
				return nil
			}
			c.gate.Leave()
		}
	}
	percpu.Unpin()
	return p.freeSlow(nil, s)
}

// Free is [Slice.Free] into the cache's own stock. A slice of another pool goes
// back to that pool.
func (c *Cache[C]) Free(s Slice[C]) error {
	if s.span == nil || s.span.pool != c.pool {
		return s.Free()
	}
	if c.gate.Enter() {
		if n, refs := c.stack(s.span.class); *n < len(refs) && s.slot.state.CompareAndSwap(s.gen, s.gen+generation) {
			refs[*n] = s.ref
			*n++
			c.requested -= s.slot.size
			s.slot.size = unused
			c.gate.Leave()
			return nil
		}
		c.gate.Leave()
	}
	return c.pool.freeSlow(c, s)
}

// stack returns where the cache keeps slots of a class, and how many it has.
func (c *Cache[C]) stack(class int) (*int, []ref[C]) {
	if uint(class) < uint(len(c.bins)) {
		b := &c.bins[class]
		return &b.n, b.refs
	}
	return &c.nLarge, c.large[:]
}

func (b *bin[C]) pop() ref[C] {
	if i := b.n - 1; uint(i) < uint(len(b.refs)) {
		b.n = i
		b.allocs++
		return b.refs[i]
	}
	return ref[C]{}
}

// popLarge takes the last freed single slot, if it has exactly the given size.
// Only that one is tried: reusing an older one would get in the way of merging.
func (c *Cache[C]) popLarge(size int64) ref[C] {
	if i := c.nLarge - 1; uint(i) < uint(len(c.large)) && c.large[i].span.size == size {
		c.nLarge = i
		c.largeAllocs[sizeBucket(size)]++
		return c.large[i]
	}
	return ref[C]{}
}

// enter gives a holder of the pool's lock the use of c, or of its P's cache if
// c is nil or closed. It must not block before it calls leave.
func (p *Pool[C]) enter(c *Cache[C]) *Cache[C] {
	p.arm() // An open cache can take in idle memory unseen.
	id := percpu.Pin()
	if c == nil || c.closed {
		shards := *p.shards.Load()
		if id >= len(shards) {
			grown := slices.Clone(shards)
			for id >= len(grown) {
				grown = append(grown, p.newCache())
			}
			p.shards.Store(&grown)
			shards = grown
		}
		c = shards[id]
	}
	c.gate.Open()
	c.gate.Enter()
	return c
}

func (c *Cache[C]) leave() {
	c.gate.Leave()
	percpu.Unpin()
}

// bin returns a bin with its stack made. Most caches use few classes.
func (c *Cache[C]) bin(class int) *bin[C] {
	b := &c.bins[class]
	if b.refs == nil {
		// Whole pairs of cache lines, so that no two Ps' stacks share one.
		n := c.pool.classes[class].cached
		b.refs = make([]ref[C], n, (n+7)&^7)
	}
	return b
}

// spill returns the older slots of a stack, keeping the given number.
func (p *Pool[C]) spill(n *int, refs []ref[C], keep int) {
	if old := *n - keep; old > 0 {
		for _, r := range refs[:old] {
			p.putSlot(r)
		}
		*n = copy(refs, refs[old:*n])
	}
}

func (p *Pool[C]) flushLarge(c *Cache[C]) { p.spill(&c.nLarge, c.large[:], 0) }

func (p *Pool[C]) flush(c *Cache[C]) {
	p.flushLarge(c)
	for i := range c.bins {
		b := &c.bins[i]
		p.spill(&b.n, b.refs, 0)
		clear(b.refs) // Let go of the spans.
	}
}

// stopCaches takes every cache from its owner, for as long as the pool's lock
// stays held. Each owner's next call then finds its gate shut and reopens it.
func (p *Pool[C]) stopCaches() {
	wasOpen := false
	for _, c := range p.caches {
		wasOpen = c.gate.Shut() || wasOpen
	}
	if wasOpen {
		percpu.Fence()
		for _, c := range p.caches {
			c.gate.Await()
		}
	}
}

// collect moves a stopped cache's counts to the pool.
func (p *Pool[C]) collect(c *Cache[C]) {
	p.pooled.Requested += c.requested
	for i := range c.bins {
		p.allocs[sizeBucket(p.classes[i].size)] += c.bins[i].allocs
		c.bins[i].allocs = 0
	}
	for i, n := range c.largeAllocs {
		p.allocs[i] += n
	}
	c.requested, c.largeAllocs = 0, [64]int64{}
}
