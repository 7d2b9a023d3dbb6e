package pool

import (
	"errors"
	"fmt"
	"math"

	"github.com/nearmem/nearmem/internal/tlsf"
	"github.com/nearmem/nearmem/internal/units"
)

// A chunk is one allocation from storage or from the parent pool.
type chunk[C comparable] struct {
	handle    C
	loan      Slice[C] // what a child pool's chunk is to the parent
	lien      Hold[C]  // keeps the loan even if the parent frees all its slices
	index     int32
	off, size int64 // off is 0 but in a child pool

	dedicated bool
	sole      *span      // of a dedicated chunk
	first     tlsf.Block // of a shared one

	committed int64
	unit      int64  // 0 if the storage does not commit
	backed    bitmap // by unit
	recent    bitmap // units freed since the last sweep, or one bit for the whole chunk
}

// An interval is the offsets from lo up to but excluding hi.
type interval struct{ lo, hi int64 }

// An extent is committed memory that the pool has set aside.
type extent[C comparable] struct {
	chunk     *chunk[C]
	block     tlsf.Block // none in a dedicated chunk
	off, size int64
	missed    bool     // storage had to be asked
	fresh     interval // just committed, and so zero
}

// carve sets aside size bytes of a shared chunk. It may drop the lock.
func (p *Pool[C]) carve(c *stock, size, align int64) (extent[C], error) {
	align = p.alignment(size, align)
	if b := p.carveAtHand(c, size, align); b != 0 {
		return p.extentOf(b), nil
	}
	return p.carveFromStorage(size, align)
}

func (p *Pool[C]) alignment(size, asked int64) int64 {
	if size >= p.opt.Quantum {
		return max(asked, p.opt.Quantum)
	}
	return max(asked, p.opt.Step)
}

// carveAtHand claims a block that needs nothing from storage, or none.
func (p *Pool[C]) carveAtHand(c *stock, size, align int64) tlsf.Block {
	// What has just been freed should merge before a place is chosen.
	c = p.enter(c)
	p.spill(&c.bins[single], 0)
	c.leave()
	p.mergePending()
	b := p.blocks.Alloc(size, align)
	if b == 0 {
		return 0
	}
	if region, off, _ := p.blocks.Range(b); !p.chunks[region].isBacked(off, size) {
		p.blocks.Free(b)
		if b = p.takeBacked(size, align, 64); b == 0 {
			return 0
		}
	}
	p.carved += size
	return b
}

// takeBacked looks through so many free blocks for a committed range, for when
// the best fit lies where memory has been released.
func (p *Pool[C]) takeBacked(size, align int64, blocks int) tlsf.Block {
	for b := range p.blocks.FreeBlocks(size) {
		if blocks--; blocks < 0 || p.idle() < size {
			break
		}
		region, off, n := p.blocks.Range(b)
		c := p.chunks[region]
		for u := c.units(off, n); c.unit != 0 && u.lo < u.hi; {
			run := c.backed.run(u, true)
			start, length := c.bytes(run)
			if at := units.RoundUp(max(start, off), align); at+size <= min(start+length, off+n) {
				return p.blocks.Take(b, at, size)
			}
			u.lo = run.hi
		}
	}
	return 0
}

func (p *Pool[C]) carveFromStorage(size, align int64) (extent[C], error) {
	return p.persist(func(lastTry bool) (extent[C], error) {
		// Nothing is taken from storage while other Ps sit on large slices.
		p.stopCaches()
		for _, c := range p.caches {
			p.spill(&c.bins[single], 0)
		}
		var b tlsf.Block
		if lastTry { // Failing that, a chunk of the exact size may fit where whole units do not.
			b = p.takeBacked(size, align, math.MaxInt)
		} else {
			b = p.blocks.Alloc(size, align)
		}
		var added *chunk[C]
		if b == 0 {
			var err error
			if added, err = p.addShared(size, align, lastTry); err != nil {
				return extent[C]{}, err
			}
			b = p.blocks.Take(added.first, added.off, size)
		}
		e := p.extentOf(b)
		p.carved += size
		e.missed = added != nil
		if err := p.commit(&e); err != nil {
			if p.unclaim(b); added != nil && p.isEmpty(added) {
				err = errors.Join(err, p.dropChunk(added))
			}
			return extent[C]{}, err
		}
		return e, nil
	})
}

func (p *Pool[C]) carveDedicated(r Request) (extent[C], error) {
	r.Align = p.alignment(r.Size, r.Align)
	return p.persist(func(bool) (extent[C], error) {
		c, err := p.addChunk(r, true)
		if err == nil {
			e := extent[C]{chunk: c, off: c.off, size: c.size, missed: true}
			if err = p.commit(&e); err == nil {
				return e, nil
			}
			err = errors.Join(err, p.dropChunk(c))
		}
		return extent[C]{}, err
	})
}

// persist calls try with both locks until it gets memory or all that could make
// room has been done. The caller holds mu.
func (p *Pool[C]) persist(try func(lastTry bool) (extent[C], error)) (e extent[C], err error) {
	const (
		asItIs = iota
		trimmed
		last
	)
	for stage := asItIs; stage <= last; stage++ {
		if stage == last && p.storage.Reclaim != nil {
			_ = p.unlocked(func() error { p.storage.Reclaim(); return nil })
		}
		err = p.withStorage(func() (err error) {
			if stage == trimmed {
				if _, err := p.trim(false); err != nil {
					return err
				}
			}
			if p.closed {
				return ErrClosed
			}
			e, err = try(stage == last) // Close waits for storageMu, so the pool stays open.
			return err
		})
		if !errors.Is(err, ErrNoMemory) {
			break
		}
	}
	return e, err
}

// addShared adds a chunk that can hold size bytes, smaller than usual if
// storage has no room for that.
func (p *Pool[C]) addShared(size, align int64, exact bool) (*chunk[C], error) {
	n := p.opt.ChunkSize
	switch {
	case exact || size > n/2:
		n = size
	case p.storage.Commit == nil:
		n = min(max(p.pooled.Reserved, n/8, 2*size), n)
	}
	if p.parent == nil {
		align = max(align, p.storage.Align, p.opt.Quantum)
	}
	for {
		n = max(units.RoundDown(n, p.opt.Quantum), size)
		c, err := p.addChunk(Request{Size: n, Align: align}, false)
		if n == size || !errors.Is(err, ErrNoMemory) || errors.Is(err, errTooManyChunks) {
			return c, err
		}
		n /= 2
	}
}

var errTooManyChunks = errors.New("raise MaxChunks or ChunkSize")

func (p *Pool[C]) addChunk(r Request, dedicated bool) (*chunk[C], error) {
	c := &chunk[C]{size: max(r.Size, 1), dedicated: dedicated, recent: newBitmap(1)}
	if n := p.pooled.Chunks + p.direct.Chunks; p.opt.MaxChunks > 0 && n >= int64(p.opt.MaxChunks) {
		return nil, fmt.Errorf("%w: all %d chunks are in use; %w", ErrNoMemory, n, errTooManyChunks)
	}
	if p.storage.Commit == nil {
		if err := p.checkLimit(c.size); err != nil {
			return nil, err
		}
	}
	err := p.unlocked(func() (err error) {
		if p.parent == nil {
			c.handle, err = p.storage.Alloc(r)
			return err
		}
		r.Zero = false // The child does it.
		if c.loan, err = p.parent.AllocWith(r); err == nil {
			c.lien, err = c.loan.Retain()
			c.handle, c.off, _ = c.lien.Range()
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	if n := len(p.vacant); n > 0 {
		c.index, p.vacant = p.vacant[n-1], p.vacant[:n-1]
	} else {
		c.index, p.chunks = int32(len(p.chunks)), append(p.chunks, nil)
	}
	p.chunks[c.index] = c
	p.publish(c.index, c.handle)
	p.usage(c.dedicated).Chunks++
	p.usage(c.dedicated).Reserved += c.size
	if p.storage.Commit == nil {
		p.countCommitted(c, c.size)
	} else {
		c.unit = p.storage.Unit
		c.backed, c.recent = newBitmap(c.size/c.unit+1), newBitmap(c.size/c.unit+1)
	}
	if !c.dedicated {
		c.first = p.blocks.Add(c.index, c.off, c.size)
	}
	return c, nil
}

// publish sets the handle that a chunk's slices read without the lock.
func (p *Pool[C]) publish(index int32, handle C) {
	if int(index) == len(*p.handles.Load()) {
		grown := make([]C, 2*index)
		copy(grown, *p.handles.Load())
		p.handles.Store(&grown)
	}
	(*p.handles.Load())[index] = handle
}

// dropChunk gives an empty chunk back. The pool forgets it even if storage objects.
func (p *Pool[C]) dropChunk(c *chunk[C]) error {
	if !c.dedicated {
		p.blocks.Remove(c.first)
	}
	p.chunks[c.index], p.vacant = nil, append(p.vacant, c.index)
	p.publish(c.index, *new(C))
	p.usage(c.dedicated).Chunks--
	p.usage(c.dedicated).Reserved -= c.size
	p.countCommitted(c, -c.committed)
	return p.unlocked(func() error {
		if p.parent != nil {
			_ = c.loan.Free() // The parent may have been first; the lien reports any other error.
			return c.lien.Release()
		}
		return p.storage.Free(c.handle)
	})
}

func (p *Pool[C]) isEmpty(c *chunk[C]) bool {
	if c.dedicated {
		return false
	}
	_, _, size := p.blocks.Range(c.first)
	return size == c.size && p.blocks.IsFree(c.first)
}

func (p *Pool[C]) checkLimit(n int64) error {
	if have := p.committed(); p.opt.Limit > 0 && n > p.opt.Limit-have {
		return fmt.Errorf("%w: %s more would pass the limit of %s, of which %s is taken; free some or raise the limit",
			ErrNoMemory, units.Bytes(n), units.Bytes(p.opt.Limit), units.Bytes(have))
	}
	return nil
}

func (p *Pool[C]) extentOf(b tlsf.Block) extent[C] {
	region, off, size := p.blocks.Range(b)
	return extent[C]{chunk: p.chunks[region], block: b, off: off, size: size}
}

// unclaim returns a block that was set aside, and gives the free block that b became part of.
func (p *Pool[C]) unclaim(b tlsf.Block) tlsf.Block {
	_, _, size := p.blocks.Range(b)
	p.carved -= size
	return p.blocks.Free(b)
}

// freeBlock is unclaim for a block that has been in use, and is now idle.
func (p *Pool[C]) freeBlock(b tlsf.Block) {
	if p.opt.IdleTime > 0 {
		region, off, size := p.blocks.Range(b)
		c := p.chunks[region]
		c.recent.set(c.units(off, size), true)
		p.arm()
	}
	if free := p.unclaim(b); p.overIdle() && p.canGiveBack(free) {
		p.shedDue = true
	}
}

// units returns the units that overlap a range.
func (c *chunk[C]) units(off, size int64) interval {
	if c.unit == 0 {
		return interval{0, 1}
	}
	shift := log2(c.unit)
	return interval{off >> shift, (off+size-1)>>shift + 1}
}

// bytes is the inverse of units.
func (c *chunk[C]) bytes(u interval) (off, size int64) {
	return u.lo * c.unit, min(u.hi*c.unit, c.size) - u.lo*c.unit
}

func (c *chunk[C]) isBacked(off, size int64) bool {
	u := c.units(off, size)
	return c.unit == 0 || c.backed.next(u, false) == u.hi
}

// commit backs the units under e that are not backed yet. Those that it gets
// before a failure stay, as idle memory.
func (p *Pool[C]) commit(e *extent[C]) error {
	c := e.chunk
	for u := c.units(e.off, e.size); c.unit != 0; {
		gap := c.backed.run(u, false)
		if gap.lo == gap.hi {
			break
		}
		off, size := c.bytes(gap)
		if err := p.checkLimit(size); err != nil {
			return err
		}
		if err := p.unlocked(func() error { return p.storage.Commit(c.handle, off, size) }); err != nil {
			return err
		}
		c.backed.set(gap, true)
		p.countCommitted(c, size)
		if e.missed = true; size > e.fresh.hi-e.fresh.lo {
			e.fresh = interval{off, off + size}
		}
		u.lo = gap.hi
	}
	return nil
}
