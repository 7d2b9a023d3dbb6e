package pool

import (
	"fmt"
	"math/bits"
	"slices"
	"sync/atomic"

	"github.com/nearmem/nearmem/internal/tlsf"
	"github.com/nearmem/nearmem/internal/units"
)

// A slot is the record of one slice. It holds no pointer, so the garbage
// collector skips the millions of them that a pool may have.
type slot struct {
	// state is the generation that a valid handle carries, plus the noted bit.
	// Freeing moves it on, so allocating need not write it.
	state atomic.Uint64
	size  int64 // as requested, or unused
	off   int64
	_     int64
}

const (
	noted      = 1 // the slot has a note, which sends its Free down the slow path
	generation = 2
	unused     = -1
)

// A span is one block of a chunk: many slots of a size class, or a single slot
// of any size. Spans are reused only for their own class and never moved, so a
// stale handle always finds its slot in a later generation.
type span[C comparable] struct {
	// One cache line has all that the fast path needs of a single slot.
	one    [1]slot // the slots of a single span
	pool   *Pool[C]
	handle C   // of its chunk
	class  int // or single
	size   int64

	chunk  *chunk[C]
	block  tlsf.Block // none in a dedicated chunk
	spread uint8      // slot i is slots[i<<spread]
	slots  []slot
	free   []uint16 // slots that are neither live nor cached
	listed int      // index in its class's partial list
	_      [56]byte // Whole lines, so that no two spans share one.
}

// single is the class of a span with one slot, and one more than the last real class.
const single = 63

// A ref is a slot and the span that it is in.
type ref[C comparable] struct {
	span *span[C]
	slot *slot
}

// A class holds the spans of one slot size.
type class[C comparable] struct {
	size    int64
	slots   int        // in a span
	cached  int        // how many a cache may hold
	partial []*span[C] // spans with a free slot
	spare   []*span[C] // spans without a block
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
		for int64(len(p.classOf)) <= size>>p.stepShift {
			p.classOf = append(p.classOf, uint8(len(p.classes)))
		}
		p.classes = append(p.classes, class[C]{size: size, slots: int(slots), cached: int(min(max(binBytes/size, 2), 128))})
		p.classLimit = uint64(size) + 1
	}
	return nil
}

// round returns the bytes that a request of n takes outside the size classes.
func (p *Pool[C]) round(n int64) int64 {
	if uint64(n) > uint64(p.opt.Quantum) { // A negative n stays below 1, and matches nothing.
		return units.RoundUp(n, p.opt.Quantum)
	}
	return units.RoundUp(max(n, 1), p.opt.Step)
}

// classFor returns the class of a size below classLimit.
func (p *Pool[C]) classFor(n int64) int {
	return int(p.classOf[(n+p.opt.Step-1)>>(p.stepShift&63)]) & single
}

// newSpan turns an extent into a span of the given class, or a single one.
func (p *Pool[C]) newSpan(class int, e *extent[C]) *span[C] {
	spare, size, slots := &p.spare, e.size, 1
	if class != single {
		c := &p.classes[class]
		spare, size, slots = &c.spare, c.size, c.slots
	}
	var s *span[C]
	if n := len(*spare); n > 0 {
		s, *spare = (*spare)[n-1], (*spare)[:n-1]
	} else {
		s = &span[C]{pool: p, class: class}
		if s.slots = s.one[:]; class != single {
			// Two Ps whose slots share a cache line are six times slower. Only
			// slices that are hardly larger than a line go without one each.
			if size >= 512 {
				s.spread = 1
			}
			s.slots, s.free = make([]slot, slots<<s.spread), make([]uint16, slots)
		}
	}
	s.handle, s.chunk, s.block, s.size = e.chunk.handle, e.chunk, e.block, size
	for i := range s.slots {
		s.slots[i].size, s.slots[i].off = unused, e.off+int64(i>>s.spread)*size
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
func (p *Pool[C]) dropSpan(s *span[C]) {
	spare := &p.spare
	if s.class != single {
		c := &p.classes[s.class]
		c.unlist(s)
		spare = &c.spare
	}
	*spare = append(*spare, s)
	p.owners[s.block] = nil
	p.freeBlock(s.block)
}

func (c *class[C]) list(s *span[C]) { s.listed, c.partial = len(c.partial), append(c.partial, s) }

func (c *class[C]) unlist(s *span[C]) {
	last := c.partial[len(c.partial)-1]
	c.partial[s.listed], last.listed = last, s.listed
	c.partial = c.partial[:len(c.partial)-1]
}

// takeSlot returns a free slot of a class that has a partial span.
func (p *Pool[C]) takeSlot(c *class[C]) ref[C] {
	s := c.partial[len(c.partial)-1]
	n := len(s.free) - 1
	r := ref[C]{s, &s.slots[s.free[n]<<s.spread]}
	if s.free = s.free[:n]; n == 0 {
		c.unlist(s)
	}
	p.pooled.Slices++
	p.pooled.InUse += s.size
	return r
}

// putSlot takes back an unused slot of a shared chunk.
func (p *Pool[C]) putSlot(r ref[C]) {
	s := r.span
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
	s.free = append(s.free, uint16(uint32(r.slot.off-s.slots[0].off)/uint32(s.size)))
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
