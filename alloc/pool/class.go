package pool

import (
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/nearmem/nearmem/internal/tlsf"
	"github.com/nearmem/nearmem/internal/units"
)

// A slot is the record of one slice, and all that the fast path reads of it. It
// holds no pointer, so the garbage collector skips the millions that a pool may have.
type slot struct {
	// state is what a valid handle carries, plus the noted bit: a generation above
	// the class. Freeing moves it on, so allocating need not write it.
	state atomic.Uint64
	size  int64 // as requested; its complement once freed
	off   int64
	chunk int32
	block tlsf.Block // of its span; none in a dedicated chunk
}

const (
	single     = 63  // the class of a span with one slot, and the mask of any class
	noted      = 64  // the slot has a note, which sends its Free down the slow path
	generation = 128 // A slot freed every 10 ns would wrap in 45 years.
)

// A span is one block of a chunk: many slots of a size class, or a single slot
// of any size. Spans are reused only for their own class and never moved, so a
// stale handle always finds its slot in a later generation.
type span struct {
	one    [1]slot // the slots of a single span
	size   int64
	class  uint8
	spread uint8 // slot i is slots[i<<spread]
	listed int   // index in its class's partial list
	slots  []slot
	free   []uint16 // slots that are neither live nor cached
	_      [24]byte // Whole lines, so that no two spans share one.
}

func (p *Pool[C]) spanOf(s *slot) *span {
	if s.block == 0 {
		return p.chunks[s.chunk].sole
	}
	return p.owners[s.block]
}

// A class holds the spans of one slot size.
type class struct {
	size    int64
	slots   int     // in a span
	cached  int     // how many a cache may hold
	partial []*span // spans with a free slot
	spare   []*span // spans without a block
}

const (
	spanBytes = 64 * units.KiB  // a span's size, unless that makes too few slots or too many
	binBytes  = 256 * units.KiB // what a cache holds of one class, likewise
)

func (p *Pool[C]) makeClasses() error {
	o := p.opt
	p.stepShift = uint8(bits.TrailingZeros64(uint64(o.Step)))
	if o.NoClasses || o.Debug {
		return nil
	}
	sizes := slices.Clone(o.Classes)
	if len(sizes) > single || slices.ContainsFunc(sizes, func(n int64) bool { return n <= 0 || n > units.MiB }) {
		return fmt.Errorf("pool: %w: there may be 63 classes, from 1 byte to 1 MiB", ErrInvalid)
	}
	if len(sizes) == 0 {
		for n := o.Step; n <= 32*units.KiB; n += max(o.Step, 1<<bits.Len64(uint64(n))/8) {
			sizes = append(sizes, n)
		}
	}
	for i, n := range sizes {
		sizes[i] = p.round(n)
	}
	slices.Sort(sizes)
	for _, size := range slices.Compact(sizes) {
		slots := min(max(spanBytes/size, 4), 1024, o.ChunkSize/size)
		if slots < 2 {
			break
		}
		for int64(len(p.classOf)) < size>>p.stepShift {
			p.classOf = append(p.classOf, uint8(len(p.classes)))
		}
		p.classes = append(p.classes, class{size: size, slots: int(slots), cached: int(min(max(binBytes/size, 2), 128))})
		p.classLimit = uint64(size) + 1
	}
	return nil
}

// round returns the bytes that a request of n takes outside the size classes.
func (p *Pool[C]) round(n int64) int64 {
	if n > p.opt.Quantum {
		return units.RoundUp(n, p.opt.Quantum)
	}
	return units.RoundUp(max(n, 1), p.opt.Step)
}

// classFor returns the class of a size below classLimit.
func (p *Pool[C]) classFor(n int64) int {
	return int(p.classOf[max(n-1, 0)>>p.stepShift])
}

// newSpan turns an extent into a span of the given class, or a single one.
func (p *Pool[C]) newSpan(class int, e *extent[C]) *span {
	spare, size, slots := &p.spare, e.size, 1
	if class != single {
		c := &p.classes[class]
		spare, size, slots = &c.spare, c.size, c.slots
	}
	var s *span
	if n := len(*spare); n > 0 {
		s, *spare = (*spare)[n-1], (*spare)[:n-1]
	} else {
		s = &span{class: uint8(class)}
		if s.slots = s.one[:]; class != single {
			// Two Ps whose slots share a cache line are six times slower. Only
			// slices that are hardly larger than a line go without one each.
			if size >= 512 {
				s.spread = 1
			}
			s.slots, s.free = make([]slot, slots<<s.spread), make([]uint16, slots)
		}
		for i := range s.slots {
			s.slots[i].state.Store(uint64(class))
		}
	}
	s.size = size
	for i := range s.slots {
		slot := &s.slots[i]
		slot.size, slot.off, slot.chunk, slot.block = ^0, e.off+int64(i>>s.spread)*size, e.chunk.index, e.block
	}
	if e.block == 0 {
		e.chunk.sole = s
		return s
	}
	for int(e.block) >= len(p.owners) {
		p.owners = append(p.owners, nil)
	}
	p.owners[e.block] = s
	if class != single {
		// Even slots go first, so that the busiest do not share lines either.
		s.free = s.free[:0]
		for _, last := range [...]int{slots&^1 - 1, (slots - 1) &^ 1} {
			for i := last; i >= 0; i -= 2 {
				s.free = append(s.free, uint16(i))
			}
		}
		p.classes[class].list(s)
	}
	return s
}

// dropSpan returns the block of an unused span.
func (p *Pool[C]) dropSpan(s *span) {
	spare := &p.spare
	if s.class != single {
		c := &p.classes[s.class]
		c.unlist(s)
		spare = &c.spare
	}
	*spare = append(*spare, s)
	b := s.slots[0].block
	p.owners[b] = nil
	p.freeBlock(b)
}

func (c *class) list(s *span) { s.listed, c.partial = len(c.partial), append(c.partial, s) }

func (c *class) unlist(s *span) {
	last := c.partial[len(c.partial)-1]
	c.partial[s.listed], last.listed = last, s.listed
	c.partial = c.partial[:len(c.partial)-1]
}

// takeSlot returns a free slot of a class that has a partial span.
func (p *Pool[C]) takeSlot(c *class) *slot {
	s := c.partial[len(c.partial)-1]
	n := len(s.free) - 1
	r := &s.slots[s.free[n]<<s.spread]
	if s.free = s.free[:n]; n == 0 {
		c.unlist(s)
	}
	p.pooled.Slices++
	p.pooled.InUse += s.size
	return r
}

// putSlot takes back an unused slot of a shared chunk.
func (p *Pool[C]) putSlot(r *slot) {
	s := p.owners[r.block]
	p.pooled.Slices--
	p.pooled.InUse -= s.size
	if s.class == single {
		p.dropSpan(s)
		return
	}
	c := &p.classes[s.class]
	if len(s.free) == 0 {
		c.list(s)
	}
	s.free = append(s.free, uint16(uint32(r.off-s.slots[0].off)/uint32(s.size)))
	// A class keeps its last span, which it would otherwise make again at once.
	if len(s.free) == c.slots && (len(c.partial) > 1 || p.closed) {
		p.dropSpan(s)
	}
}

// dropEmptySpans returns the blocks that the classes keep in reserve.
func (p *Pool[C]) dropEmptySpans() {
	for i := range p.classes {
		c := &p.classes[i]
		for j := len(c.partial) - 1; j >= 0; j-- {
			if s := c.partial[j]; len(s.free) == c.slots {
				p.dropSpan(s)
			}
		}
	}
}
