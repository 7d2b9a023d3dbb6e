package pool

import (
	"slices"

	"github.com/nearmem/nearmem/internal/percpu"
)

// A Cache is one goroutine's own stock of free slices, which saves it the cost
// of finding its P's. It holds up to 256 KiB of each size class, and up to 16
// larger slices until it is next asked for one of another size. The pool empties
// it when memory runs short or stays idle.
//
// Only one goroutine at a time may use a Cache. Its slices are the pool's, and
// may be freed anywhere.
type Cache[C comparable] struct {
	stock stock
	pool  *Pool[C]
}

const (
	cachedSingles  = 16
	pendingSingles = 1024
)

// NewCache returns an empty cache. Close it when done.
func (p *Pool[C]) NewCache() *Cache[C] {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := &Cache[C]{pool: p}
	p.caches = append(p.caches, &c.stock)
	return c
}

// Close returns the cache's stock to the pool. Later calls go to the pool itself.
func (c *Cache[C]) Close() {
	p := c.pool
	p.mu.Lock()
	defer p.mu.Unlock()
	if s := &c.stock; !s.closed {
		s.closed = true
		s.gate.Shut() // The caller is the owner, so nobody is inside.
		p.collect(s)
		p.flush(s)
		p.caches = slices.DeleteFunc(p.caches, func(other *stock) bool { return other == s })
	}
}

// The four functions that follow are the fast path. They repeat each other
// because the compiler will not inline what they share, and a call costs a
// tenth of their time.

// Alloc returns a slice of n bytes with unspecified contents.
func (p *Pool[C]) Alloc(n int64) (Slice[C], error) {
	if p.opt.SampleBytes > 0 && p.sampled(n) {
		return p.allocSlow(nil, &Request{Size: n}, true)
	}
	if c := p.shards.of(percpu.Pin()); c != nil {
		if c.gate.Enter() {
			var r *slot
			if i := uint64(n-1) >> (p.stepShift & 63); i < uint64(len(p.classOf)) {
				r = c.pop(p.classOf[i])
			} else {
				r = c.popSingle(n)
			}
			if r != nil {
				state := c.hand(r, n)
				c.leave()
				return Slice[C]{p, r, state}, nil
			}
		}
		c.gate.Leave()
	}
	percpu.Unpin()
	return p.allocPlain(nil, n)
}

// Alloc is [Pool.Alloc] from the cache's own stock.
func (c *Cache[C]) Alloc(n int64) (Slice[C], error) {
	p := c.pool
	if p.opt.SampleBytes > 0 && p.sampled(n) {
		return p.allocSlow(&c.stock, &Request{Size: n}, true)
	}
	if c.stock.gate.Enter() {
		var r *slot
		if i := uint64(n-1) >> (p.stepShift & 63); i < uint64(len(p.classOf)) {
			r = c.stock.pop(p.classOf[i])
		} else {
			r = c.stock.popSingle(n)
		}
		if r != nil {
			state := c.stock.hand(r, n)
			c.stock.gate.Leave()
			return Slice[C]{p, r, state}, nil
		}
	}
	c.stock.gate.Leave()
	return p.allocPlain(&c.stock, n)
}

// Free ends the slice. Its memory is reused once every [Hold] on it is released.
func (s Slice[C]) Free() error {
	if s.pool == nil {
		return errZeroSlice
	}
	id := percpu.Pin()
	if c := s.pool.shards.of(id); c != nil {
		if c.gate.Enter() && c.push(s.slot, s.state) {
			c.leave()
			return nil
		}
		c.gate.Leave()
	}
	percpu.Unpin()
	return s.pool.freeSlow(nil, s.slot, s.state)
}

// Free is [Slice.Free] into the cache's own stock. A slice of another pool goes
// back to that pool.
func (c *Cache[C]) Free(s Slice[C]) error {
	if s.pool != c.pool {
		return s.Free()
	}
	if c.stock.gate.Enter() && c.stock.push(s.slot, s.state) {
		c.stock.gate.Leave()
		return nil
	}
	c.stock.gate.Leave()
	return c.pool.freeSlow(&c.stock, s.slot, s.state)
}

// enter gives a holder of the pool's lock the use of c, or of its P's cache if
// c is nil or closed. It must not block before it calls leave.
func (p *Pool[C]) enter(c *stock) *stock {
	p.arm() // An open cache can take in idle memory unseen.
	id := percpu.Pin()
	if c == nil || c.closed {
		if c = p.shards.of(id); c == nil {
			c = p.newShard(id)
		}
	}
	c.gate.Open()
	c.gate.Enter()
	return c
}

func (p *Pool[C]) newShard(id int) *stock {
	if id >= len(p.shards) && p.common != nil {
		return p.common
	}
	c := new(stock)
	if p.caches = append(p.caches, c); id < len(p.shards) {
		p.shards[id].Store(c)
	} else {
		p.common = c
	}
	return c
}

// bin returns a bin of c with its stack made.
func (p *Pool[C]) bin(c *stock, class int) *bin {
	b := &c.bins[class]
	if b.slots == nil {
		n := cachedSingles
		if class != single {
			n = p.classes[class].cached
		}
		// Whole pairs of cache lines, so that no two Ps' stacks share one.
		b.slots = make([]*slot, (n+15)&^15)[:0:n]
	}
	return b
}

// spill returns the older slots of a bin, keeping the given number.
func (p *Pool[C]) spill(b *bin, keep int) {
	if old := len(b.slots) - keep; old > 0 {
		for _, r := range b.slots[:old] {
			p.putSlot(r)
		}
		b.slots = b.slots[:copy(b.slots, b.slots[old:])]
	}
}

// makeRoom empties some of a full bin. Single slots are left for the next
// allocation to merge: where one goroutine allocates and another frees, the
// free lists then stay in one processor's cache.
func (p *Pool[C]) makeRoom(b *bin, class int) {
	if class != single {
		p.spill(b, len(b.slots)/2)
		return
	}
	p.pending, b.slots = append(p.pending, b.slots...), b.slots[:0]
	if len(p.pending) >= pendingSingles {
		p.mergePending()
	}
}

func (p *Pool[C]) mergePending() {
	for _, r := range p.pending {
		p.putSlot(r)
	}
	p.pending = p.pending[:0]
}

func (p *Pool[C]) flush(c *stock) {
	for i := range c.bins {
		b := &c.bins[i]
		p.spill(b, 0)
		clear(b.slots[:cap(b.slots)]) // Let go of the spans.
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
	p.mergePending()
}

// collect moves a stopped cache's counts to the pool.
func (p *Pool[C]) collect(c *stock) {
	p.pooled.Requested += c.requested
	for i := range p.classes {
		p.allocs[sizeBucket(p.classes[i].size)] += c.bins[i].allocs
		c.bins[i].allocs = 0
	}
	for i, n := range c.singleAllocs {
		p.allocs[max(i, int(p.stepShift))] += n // They were counted before rounding.
	}
	c.requested, c.singleAllocs = 0, [64]int64{}
}
