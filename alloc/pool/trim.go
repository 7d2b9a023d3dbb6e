package pool

import (
	"errors"
	"time"

	"github.com/nearmem/nearmem/internal/tlsf"
)

// Trim empties the caches, gives all idle memory back to storage, and returns
// how many committed bytes that was.
func (p *Pool[C]) Trim() (int64, error) {
	p.lockAll()
	defer p.unlockAll()
	return p.trim(false)
}

// trim needs both locks. With spareRecent it keeps what was freed since the last sweep.
func (p *Pool[C]) trim(spareRecent bool) (int64, error) {
	p.stopCaches()
	for _, c := range p.caches {
		p.flush(c)
	}
	p.dropEmptySpans()
	if !spareRecent {
		p.spare = nil
		for i := range p.classes {
			p.classes[i].spare = nil
		}
	}
	before := p.committed()
	err := p.giveBack(spareRecent, func() bool { return true })
	return before - p.committed(), err
}

// idle returns the committed bytes of shared chunks that no span covers.
func (p *Pool[C]) idle() int64 { return p.pooled.Committed - p.carved }

func (p *Pool[C]) overIdle() bool {
	return p.closed || p.opt.MaxIdle != 0 && p.idle() > max(p.opt.MaxIdle, 0)
}

// shed gives back memory until the idle allowance is met. It needs both locks.
func (p *Pool[C]) shed() error {
	p.shedDue = false
	return p.giveBack(false, p.overIdle)
}

// giveBack returns idle memory to storage, newest chunk first, while more says so.
func (p *Pool[C]) giveBack(spareRecent bool, more func() bool) (err error) {
	for i := len(p.chunks) - 1; i >= 0 && more(); i-- {
		c := p.chunks[i]
		if c == nil || c.dedicated {
			continue
		}
		all := c.units(c.off, c.size)
		if p.isEmpty(c) && (!spareRecent || c.recent.next(all, true) == all.hi) {
			err = errors.Join(err, p.dropChunk(c))
		} else if c.unit != 0 {
			err = errors.Join(err, p.releaseUnits(c, spareRecent, more))
		}
	}
	return err
}

// releaseUnits releases the units of c that lie wholly in free blocks.
func (p *Pool[C]) releaseUnits(c *chunk[C], spareRecent bool, more func() bool) (err error) {
	// The runs are marked as gone before the lock is dropped. Whoever is handed
	// one meanwhile then waits for storageMu, and commits it again.
	var runs []interval
	for b := range p.blocks.Blocks(c.first) {
		for more() {
			run := p.releasable(b, spareRecent)
			if run.lo == run.hi {
				break
			}
			_, size := c.bytes(run)
			c.backed.set(run, false)
			p.countCommitted(c, -size)
			runs = append(runs, run)
		}
	}
	for _, run := range runs {
		off, size := c.bytes(run)
		if failure := p.unlocked(func() error { return p.storage.Release(c.handle, off, size) }); failure != nil {
			c.backed.set(run, true)
			p.countCommitted(c, size)
			err = errors.Join(err, failure)
		}
	}
	return err
}

// releasable returns the first run of backed units wholly within b, if b is free.
func (p *Pool[C]) releasable(b tlsf.Block, spareRecent bool) interval {
	region, off, size := p.blocks.Range(b)
	c := p.chunks[region]
	if c.unit == 0 || !p.blocks.IsFree(b) {
		return interval{}
	}
	u := interval{(off + c.unit - 1) / c.unit, (off + size) / c.unit}
	if off+size == c.size {
		u.hi = c.units(0, c.size).hi
	}
	for u.lo < u.hi {
		run := c.backed.run(u, true)
		u.lo = run.hi
		if spareRecent {
			run = c.recent.run(run, false)
		}
		if run.lo < run.hi {
			return run
		}
	}
	return interval{}
}

// canGiveBack reports whether storage could have some of b.
func (p *Pool[C]) canGiveBack(b tlsf.Block) bool {
	region, _, _ := p.blocks.Range(b)
	return p.isEmpty(p.chunks[region]) || p.releasable(b, false) != interval{}
}

// arm starts the idle timer, unless it is running.
func (p *Pool[C]) arm() {
	if !p.armed && p.opt.IdleTime > 0 && !p.closed {
		p.startTimer()
	}
}

func (p *Pool[C]) startTimer() {
	p.armed = true
	if p.timer == nil {
		p.timer = time.AfterFunc(p.opt.IdleTime, p.sweep)
	} else {
		p.timer.Reset(p.opt.IdleTime)
	}
}

// sweep gives back what has been idle since the last sweep. It leaves the
// caches shut, so that the next use of the pool arms the timer again.
func (p *Pool[C]) sweep() {
	p.lockAll()
	defer p.unlockAll()
	if p.closed {
		return
	}
	_, _ = p.trim(true) // Nobody is there to tell, and what failed is tried again.
	p.armed = false
	for _, c := range p.caches {
		if c.gate.IsOpen() { // Reopened while storage was being called.
			p.arm()
		}
	}
	for _, c := range p.chunks {
		if c == nil || c.dedicated {
			continue
		}
		clear(c.recent)
		for b := range p.blocks.Blocks(c.first) {
			if p.armed || p.canGiveBack(b) {
				p.arm()
				break
			}
		}
	}
}
