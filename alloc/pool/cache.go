package pool

import (
	"math/bits"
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
	_         [64]byte
	gate      percpu.Gate // guards everything below but pool and closed
	pool      *Pool[C]
	requested int64 // allocated less freed here, so it may be negative

	bins         [single + 1]bin[C]
	singleAllocs [64]int64 // by sizeBucket

	closed bool // under the pool's lock
	_      [64]byte
}

// A bin is a stack of free slots of one class.
type bin[C comparable] struct {
	n      int
	allocs int64
	refs   []ref[C] // made on first use
}

const (
	cachedSingles  = 16
	pendingSingles = 1024
)

func sizeBucket(size int64) int { return bits.Len64(uint64(size-1)) & 63 }

// NewCache returns an empty cache. Close it when done.
func (p *Pool[C]) NewCache() *Cache[C] {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.newCache()
}

func (p *Pool[C]) newCache() *Cache[C] {
	c := &Cache[C]{pool: p}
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
	if p.opt.SampleBytes > 0 && p.sampled(n) {
		return p.allocSlow(nil, &Request{Size: n}, true)
	}
	if c := p.shard(percpu.Pin()); c != nil && c.gate.Enter() {
		var r ref[C]
		if uint64(n) < p.classLimit {
			r = c.bins[p.classFor(n)].pop()
		} else {
			r = c.popSingle(p.round(n))
		}
		if r.slot != nil {
			s := c.hand(r, n)
			c.leave()
			return s, nil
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
		return p.allocSlow(c, &Request{Size: n}, true)
	}
	if c.gate.Enter() {
		var r ref[C]
		if uint64(n) < p.classLimit {
			r = c.bins[p.classFor(n)].pop()
		} else {
			r = c.popSingle(p.round(n))
		}
		if r.slot != nil {
			s := c.hand(r, n)
			c.gate.Leave()
			return s, nil
		}
		c.gate.Leave()
	}
	return p.allocPlain(c, n)
}

// Free ends the slice. Its memory is reused once every [Hold] on it is released.
func (s Slice[C]) Free() error {
	if s.span == nil {
		return errZeroSlice
	}
	id := percpu.Pin()
	if c := s.span.pool.shard(id); c != nil && c.gate.Enter() {
		if c.push(s) {
			c.gate.Leave()
			percpu.Unpin()
			return nil
		}
		c.gate.Leave()
	}
	percpu.Unpin()
	return s.span.pool.freeSlow(nil, s)
}

// Free is [Slice.Free] into the cache's own stock. A slice of another pool goes
// back to that pool.
func (c *Cache[C]) Free(s Slice[C]) error {
	if s.span == nil || s.span.pool != c.pool {
		return s.Free()
	}
	if c.gate.Enter() {
		if c.push(s) {
			c.gate.Leave()
			return nil
		}
		c.gate.Leave()
	}
	return c.pool.freeSlow(c, s)
}

func (p *Pool[C]) shard(id int) *Cache[C] {
	if uint(id) < uint(len(p.shards)) {
		return p.shards[id].Load()
	}
	return nil
}

func (c *Cache[C]) hand(r ref[C], n int64) Slice[C] {
	r.slot.size = n
	c.requested += n
	return Slice[C]{r, r.slot.state.Load()}
}

// push frees s into its bin, unless the bin is full or s is stale or has a note.
func (c *Cache[C]) push(s Slice[C]) bool {
	b := &c.bins[s.span.class&single]
	// The swap is the one atomic instruction of an Alloc and Free. It is what
	// lets only one of two racing frees win.
	if b.n >= len(b.refs) || !s.slot.state.CompareAndSwap(s.gen, s.gen+generation) {
		return false
	}
	b.refs[b.n] = s.ref
	b.n++
	c.requested -= s.slot.size
	s.slot.size = unused
	return true
}

func (b *bin[C]) pop() ref[C] {
	if i := b.n - 1; uint(i) < uint(len(b.refs)) {
		b.n = i
		b.allocs++
		return b.refs[i]
	}
	return ref[C]{}
}

// popSingle takes the last freed single slot, if it has exactly the given size.
// Only that one is tried: reusing an older one would get in the way of merging.
func (c *Cache[C]) popSingle(size int64) ref[C] {
	b := &c.bins[single]
	if i := b.n - 1; uint(i) < uint(len(b.refs)) && b.refs[i].span.size == size {
		b.n = i
		c.singleAllocs[sizeBucket(size)]++
		return b.refs[i]
	}
	return ref[C]{}
}

// enter gives a holder of the pool's lock the use of c, or of its P's cache if
// c is nil or closed. It must not block before it calls leave.
func (p *Pool[C]) enter(c *Cache[C]) *Cache[C] {
	p.arm() // An open cache can take in idle memory unseen.
	id := percpu.Pin()
	if c == nil || c.closed {
		if c = p.shard(id); c == nil {
			c = p.newShard(id)
		}
	}
	c.gate.Open()
	c.gate.Enter()
	return c
}

func (p *Pool[C]) newShard(id int) *Cache[C] {
	if id < len(p.shards) {
		p.shards[id].Store(p.newCache())
		return p.shards[id].Load()
	}
	if p.common == nil {
		p.common = p.newCache()
	}
	return p.common
}

func (c *Cache[C]) leave() {
	c.gate.Leave()
	percpu.Unpin()
}

// bin returns a bin with its stack made.
func (c *Cache[C]) bin(class int) *bin[C] {
	b := &c.bins[class]
	if b.refs == nil {
		n := cachedSingles
		if class != single {
			n = c.pool.classes[class].cached
		}
		// Whole pairs of cache lines, so that no two Ps' stacks share one.
		b.refs = make([]ref[C], n, (n+7)&^7)
	}
	return b
}

// spill returns the older slots of a bin, keeping the given number.
func (p *Pool[C]) spill(b *bin[C], keep int) {
	if old := b.n - keep; old > 0 {
		for _, r := range b.refs[:old] {
			p.putSlot(r)
		}
		b.n = copy(b.refs, b.refs[old:b.n])
	}
}

// makeRoom empties some of a full bin. Single slots are left for the next
// allocation to merge: where one goroutine allocates and another frees, the
// free lists then stay in one processor's cache.
func (p *Pool[C]) makeRoom(b *bin[C], class int) {
	if class != single {
		p.spill(b, b.n/2)
		return
	}
	p.pending, b.n = append(p.pending, b.refs...), 0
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

func (p *Pool[C]) flush(c *Cache[C]) {
	for i := range c.bins {
		p.spill(&c.bins[i], 0)
		clear(c.bins[i].refs) // Let go of the spans.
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
func (p *Pool[C]) collect(c *Cache[C]) {
	p.pooled.Requested += c.requested
	for i := range p.classes {
		p.allocs[sizeBucket(p.classes[i].size)] += c.bins[i].allocs
		c.bins[i].allocs = 0
	}
	for i, n := range c.singleAllocs {
		p.allocs[i] += n
	}
	c.requested, c.singleAllocs = 0, [64]int64{}
}
