package pool

import (
	"errors"
	"fmt"
)

// A Slice is a handle to part of a chunk. Copies of it are the same slice, and
// all become invalid together.
type Slice[C comparable] struct {
	pool  *Pool[C]
	slot  *slot
	state uint64 // the slot's, for as long as the slice lives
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
func (s Slice[C]) Valid() bool { return s.slot != nil && s.slot.state.Load()&^noted == s.state }

// Range returns the slice's chunk, its offset there and the size that was asked
// for. All are zero if s is not valid.
func (s Slice[C]) Range() (chunk C, off, size int64) {
	if !s.Valid() {
		return chunk, 0, 0
	}
	return s.pool.locate(s.slot)
}

func (p *Pool[C]) locate(s *slot) (chunk C, off, size int64) {
	return (*p.handles.Load())[s.chunk], s.off, s.size
}

func (p *Pool[C]) freeSlow(c *stock, r *slot, live uint64) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	state := r.state.Load()
	if state&^noted != live || !r.state.CompareAndSwap(state, live+generation) {
		return fmt.Errorf("free: %w", ErrFreed)
	}
	if state&noted != 0 && p.stillHeld(r) {
		return nil
	}
	return p.recycle(c, r, state&noted != 0)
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
func (p *Pool[C]) recycle(c *stock, r *slot, hadNote bool) error {
	s := p.spanOf(r)
	p.usage(r.block == 0).Requested -= r.size
	r.size = ^r.size
	switch {
	case r.block == 0:
		chunk := p.chunks[r.chunk]
		p.direct.Slices--
		p.direct.InUse -= s.size
		chunk.sole = nil
		p.spare = append(p.spare, s)
		return p.withStorage(func() error { return p.dropChunk(chunk) })
	case p.closed || p.opt.NoClasses || hadNote && s.class == single: // Not fit for a cache.
		p.putSlot(r)
	default:
		c = p.enter(c)
		b := p.bin(c, int(s.class))
		if len(b.slots) == cap(b.slots) {
			p.makeRoom(b, int(s.class))
		}
		b.slots = append(b.slots, r)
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
	pool *Pool[C]
	slot *slot
	id   uint64
}

// Retain takes a hold on s.
func (s Slice[C]) Retain() (Hold[C], error) {
	if p := s.pool; p != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		if state := s.slot.state.Load(); state&^noted == s.state && s.slot.state.CompareAndSwap(state, state|noted) {
			n := p.notes[s.slot]
			n.holds++
			p.holdID++
			p.notes[s.slot], p.holds[p.holdID] = n, struct{}{}
			return Hold[C]{p, s.slot, p.holdID}, nil
		}
	}
	return Hold[C]{}, fmt.Errorf("retain: %w", ErrFreed)
}

// lock locks the hold's pool and returns it, or returns nil if the hold is over.
func (h Hold[C]) lock() *Pool[C] {
	p := h.pool
	if p == nil {
		return nil
	}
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
	return p.locate(h.slot)
}

// Release ends the hold. A second Release is an error.
func (h Hold[C]) Release() error {
	p := h.lock()
	if p == nil {
		return fmt.Errorf("release a hold: %w", ErrFreed)
	}
	defer p.mu.Unlock()
	delete(p.holds, h.id)
	n := p.notes[h.slot]
	n.holds--
	if p.notes[h.slot] = n; !n.freed || p.stillHeld(h.slot) {
		return nil
	}
	return p.recycle(nil, h.slot, true)
}

// FreeAll frees every slice at once and gives back all storage but what holds
// and child pools keep. Only a Free may race with it: any other use of a slice,
// such as zeroing a new one, would be a use after free.
func (p *Pool[C]) FreeAll() error {
	p.mu.Lock()
	var live []Slice[C]
	for r := range p.inUse() {
		if !p.notes[r].freed {
			live = append(live, Slice[C]{p, r, r.state.Load() &^ noted})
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
