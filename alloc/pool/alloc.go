package pool

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/nearmem/nearmem/internal/units"
)

// AllocWith returns a slice as r describes. A name, a tag or an alignment above
// the step takes the pool's lock, which [Pool.Alloc] mostly does not.
func (p *Pool[C]) AllocWith(r Request) (Slice[C], error) {
	// Small slices are quicker to clear than to ask the slow path about.
	if r == (Request{Size: r.Size}) || r == (Request{Size: r.Size, Zero: true}) && uint64(r.Size) < p.classLimit && p.storage.Zero != nil {
		s, err := p.Alloc(r.Size)
		if err != nil || !r.Zero {
			return s, err
		}
		return p.zero(s, interval{})
	}
	return p.allocSlow(nil, &r, p.sampled(r.Size))
}

// allocPlain follows a miss in a cache. It is allocSlow with a short cut for the
// commonest miss: a plain slice out of memory that is at hand.
func (p *Pool[C]) allocPlain(c *stock, n int64) (Slice[C], error) {
	var r *slot
	p.mu.Lock()
	switch {
	case p.closed:
	case uint64(n) < p.classLimit:
		r = p.smallAtHand(c, p.classFor(n))
	case uint64(n) <= maxSize && p.opt.MaxIdle == 0 && !p.opt.Debug:
		size := p.round(n)
		if b := p.carveAtHand(c, size, p.alignment(size, 0)); b != 0 {
			e := p.extentOf(b)
			r = p.newSingle(&e)
		}
	}
	if r == nil {
		p.mu.Unlock()
		return p.allocSlow(c, &Request{Size: n}, false)
	}
	s := p.hand(r, n)
	p.mu.Unlock()
	return s, nil
}

func (p *Pool[C]) newSingle(e *extent[C]) *slot {
	s, u := p.newSpan(single, e), p.usage(e.chunk.dedicated)
	u.Slices++
	u.InUse += e.size
	return &s.one[0]
}

// hand makes a slot a live slice of n bytes.
func (p *Pool[C]) hand(r *slot, n int64) Slice[C] {
	r.size = n
	p.usage(r.block == 0).Requested += n
	p.allocs[sizeBucket(p.spanOf(r).size)]++
	return Slice[C]{p, r, r.state.Load()}
}

func (p *Pool[C]) allocSlow(c *stock, r *Request, trace bool) (Slice[C], error) {
	var err error
	switch {
	case r.Size < 0:
		err = fmt.Errorf("%w: the size is negative", ErrInvalid)
	case r.Size > p.storage.MaxChunk:
		err = fmt.Errorf("%w: the largest possible allocation is %s", ErrNoMemory, units.Bytes(p.storage.MaxChunk))
	case r.Align != 0 && (!units.PowerOfTwo(r.Align) || r.Align > maxSize):
		err = fmt.Errorf("%w: alignment %d is not a power of two within the address space", ErrInvalid, r.Align)
	case r.Zero && p.storage.Zero == nil:
		err = fmt.Errorf("zeroing: %w by this storage", errors.ErrUnsupported)
	default:
		var s Slice[C]
		var fresh interval
		if s, fresh, err = p.allocLocked(c, r, trace); err == nil {
			if r.Zero {
				return p.zero(s, fresh)
			}
			return s, nil
		}
	}
	if r.Name != "" {
		return Slice[C]{}, fmt.Errorf("allocate %d bytes for %q: %w", r.Size, r.Name, err)
	}
	return Slice[C]{}, fmt.Errorf("allocate %d bytes: %w", r.Size, err)
}

// allocLocked also returns a part of the slice that is known to be zero.
func (p *Pool[C]) allocLocked(c *stock, r *Request, trace bool) (s Slice[C], fresh interval, err error) {
	n := note{name: r.Name, tag: r.Tag}
	if trace || p.opt.Debug {
		n.stack = make([]uintptr, 32)
		n.stack = n.stack[:runtime.Callers(3, n.stack)]
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return s, fresh, ErrClosed
	}

	size := p.round(r.Size)
	small := uint64(r.Size) < p.classLimit
	direct := r.Dedicated || p.opt.Debug || size > p.storage.MaxChunk || p.storage.Align > 0 && r.Align > p.storage.Align ||
		!small && p.opt.MaxIdle != 0 && size > p.opt.MaxIdle && p.storage.Commit == nil
	var e extent[C]
	if !direct && small && r.Align <= p.opt.Step {
		s.slot, e.missed, err = p.allocSmall(c, p.classFor(r.Size))
	}
	// With no room for a whole span there may still be room for one slice.
	if s.slot == nil && (err == nil || errors.Is(err, ErrNoMemory)) {
		if direct {
			e, err = p.carveDedicated(*r)
		} else {
			e, err = p.carve(c, size, r.Align)
		}
		if err == nil {
			s.slot, fresh = p.newSingle(&e), e.fresh
		}
	}
	if err != nil {
		return s, fresh, err
	}

	if s = p.hand(s.slot, r.Size); e.missed {
		p.misses[sizeBucket(p.spanOf(s.slot).size)]++
	}
	// A cache takes any single slot that has no note for a reusable large one.
	uncached := s.state&single == single && (direct || small || p.opt.MaxIdle != 0)
	if uncached || n.name != "" || n.tag != 0 || n.stack != nil {
		p.notes[s.slot] = n
		s.slot.state.Store(s.state | noted)
	}
	return s, fresh, nil
}

// smallAtHand takes a slot from a cache, which it half fills from the spans if it
// is empty. The result is zero if they are too.
func (p *Pool[C]) smallAtHand(c *stock, class int) (r *slot) {
	c = p.enter(c)
	b, from := p.bin(c, class), &p.classes[class]
	if len(b.slots) == 0 {
		for 2*len(b.slots) < cap(b.slots) && len(from.partial) > 0 {
			b.slots = append(b.slots, p.takeSlot(from))
		}
	}
	if n := len(b.slots) - 1; n >= 0 {
		r, b.slots = b.slots[n], b.slots[:n]
	}
	c.leave()
	return r
}

func (p *Pool[C]) allocSmall(c *stock, class int) (r *slot, missed bool, err error) {
	if r = p.smallAtHand(c, class); r != nil {
		return r, false, nil
	}
	from := &p.classes[class]
	e, err := p.carve(c, p.round(from.size*int64(from.slots)), 0)
	if err != nil {
		return r, false, err
	}
	p.newSpan(class, &e)
	return p.smallAtHand(c, class), e.missed, nil
}

// zero clears s, but for the part that is known to be zero.
func (p *Pool[C]) zero(s Slice[C], fresh interval) (Slice[C], error) {
	chunk, lo, n := s.Range()
	hi := lo + n
	for _, dirty := range [...]interval{{lo, min(hi, fresh.lo)}, {max(lo, fresh.hi), hi}} {
		if dirty.lo < dirty.hi {
			if err := p.storage.Zero(chunk, dirty.lo, dirty.hi-dirty.lo); err != nil {
				return Slice[C]{}, errors.Join(fmt.Errorf("zero %d bytes: %w", n, err), s.Free())
			}
		}
	}
	return s, nil
}

// Preallocate makes sure that n bytes can be had in one piece without asking storage.
// They count as idle, so trimming gives them back.
func (p *Pool[C]) Preallocate(n int64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	var e extent[C]
	var err error
	switch {
	case p.closed:
		err = ErrClosed
	case n < 0 || n > p.storage.MaxChunk || p.round(n) > p.storage.MaxChunk:
		err = fmt.Errorf("%w: a chunk holds from 0 to %d bytes", ErrInvalid, p.storage.MaxChunk)
	default:
		e, err = p.carve(nil, p.round(n), 0)
	}
	if err != nil {
		return fmt.Errorf("pool: preallocate %d bytes: %w", n, err)
	}
	p.freeBlock(e.block)
	return nil
}
