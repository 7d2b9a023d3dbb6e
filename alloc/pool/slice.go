package pool

import (
	"errors"
	"fmt"
)

// A Slice is a handle to part of a chunk. Copies of it are the same slice, and
// all become invalid together.
type Slice[C comparable] struct {
	ref[C]
	gen uint64
}

// A note is what few slices need, kept out of the slot so that slots stay small.
type note struct {
	name  string
	tag   uint64
	stack []uintptr
	holds int
	freed bool // only holds keep it now
}

var errZeroSlice = fmt.Errorf("free: %w, or never allocated", ErrFreed)

// Valid reports whether s has been allocated and not yet freed.
func (s Slice[C]) Valid() bool { return s.slot != nil && s.slot.state.Load()&^noted == s.gen }

// Range returns the slice's chunk, its offset there and the size that was asked
// for. All are zero if s is not valid.
func (s Slice[C]) Range() (chunk C, off, size int64) {
	if !s.Valid() {
		return chunk, 0, 0
	}
	return s.span.handle, s.slot.off, s.slot.size
}

func (p *Pool[C]) freeSlow(c *Cache[C], s Slice[C]) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	state := s.slot.state.Load()
	if state&^noted != s.gen || !s.slot.state.CompareAndSwap(state, s.gen+generation) {
		return fmt.Errorf("free: %w", ErrFreed)
	}
	if state&noted != 0 && p.stillHeld(s.slot) {
		return nil
	}
	// A single slot that has a note is not fit for a cache.
	return p.recycle(c, s.ref, state&noted == 0 || s.span.class != single)
}

// stillHeld records that a slot's owner is done, and reports whether a hold keeps it.
func (p *Pool[C]) stillHeld(s *slot) bool {
	n := p.notes[s]
	if n.freed = true; n.holds > 0 {
		p.notes[s] = n
		return true
	}
	delete(p.notes, s)
	return false
}

// recycle takes back a slot that nothing refers to any more. It may drop the lock.
func (p *Pool[C]) recycle(c *Cache[C], r ref[C], cache bool) error {
	s := r.span
	p.usage(s.chunk).Requested -= r.slot.size
	r.slot.size = unused
	switch {
	case s.chunk.dedicated:
		chunk := s.chunk
		p.direct.Slices--
		p.direct.InUse -= s.size
		chunk.sole = nil
		p.spare = append(p.spare, s)
		return p.withStorage(func() error { return p.dropChunk(chunk) })
	case !cache || p.closed || p.opt.NoClasses:
		p.putSlot(r)
	default:
		c = p.enter(c)
		b := c.bin(s.class)
		if b.n == len(b.refs) {
			p.makeRoom(b, s.class)
		}
		b.refs[b.n] = r
		b.n++
		c.leave()
	}
	if p.shedDue {
		return p.withStorage(p.shed)
	}
	return nil
}

// A Hold keeps a slice's memory from being reused, even after the slice is
// freed: for a second owner, or for work in flight on a device.
type Hold[C comparable] struct {
	ref ref[C]
	id  uint64
}

// Retain takes a hold on s.
func (s Slice[C]) Retain() (Hold[C], error) {
	if s.span != nil {
		p := s.span.pool
		p.mu.Lock()
		defer p.mu.Unlock()
		if state := s.slot.state.Load(); state&^noted == s.gen && s.slot.state.CompareAndSwap(state, state|noted) {
			n := p.notes[s.slot]
			n.holds++
			p.holdID++
			p.notes[s.slot], p.holds[p.holdID] = n, struct{}{}
			return Hold[C]{s.ref, p.holdID}, nil
		}
	}
	return Hold[C]{}, fmt.Errorf("retain: %w", ErrFreed)
}

// lock locks the hold's pool and returns it, or returns nil if the hold is over.
func (h Hold[C]) lock() *Pool[C] {
	if h.ref.span == nil {
		return nil
	}
	p := h.ref.span.pool
	p.mu.Lock()
	if _, ok := p.holds[h.id]; !ok {
		p.mu.Unlock()
		return nil
	}
	return p
}

// Range is [Slice.Range] for as long as the hold lasts.
func (h Hold[C]) Range() (chunk C, off, size int64) {
	p := h.lock()
	if p == nil {
		return chunk, 0, 0
	}
	defer p.mu.Unlock()
	return h.ref.span.handle, h.ref.slot.off, h.ref.slot.size
}

// Release ends the hold. A second Release is an error.
func (h Hold[C]) Release() error {
	p := h.lock()
	if p == nil {
		return fmt.Errorf("release a hold: %w", ErrFreed)
	}
	defer p.mu.Unlock()
	delete(p.holds, h.id)
	n := p.notes[h.ref.slot]
	n.holds--
	if p.notes[h.ref.slot] = n; !n.freed || p.stillHeld(h.ref.slot) {
		return nil
	}
	return p.recycle(nil, h.ref, h.ref.span.class != single)
}

// FreeAll frees every slice at once and gives back all storage but what holds
// and child pools keep.
func (p *Pool[C]) FreeAll() error {
	p.mu.Lock()
	var live []Slice[C]
	for r := range p.inUse() {
		if !p.notes[r.slot].freed {
			live = append(live, Slice[C]{r, r.slot.state.Load() &^ noted})
		}
	}
	p.mu.Unlock()
	var failures error
	for _, s := range live {
		if err := s.Free(); !errors.Is(err, ErrFreed) { // Its owner may have been quicker.
			failures = errors.Join(failures, err)
		}
	}
	_, err := p.Trim()
	return errors.Join(failures, err)
}
