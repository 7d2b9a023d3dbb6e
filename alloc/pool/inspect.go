package pool

import (
	"fmt"
	"iter"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"

	"github.com/nearmem/nearmem/internal/units"
)

// Info describes a live slice.
type Info[C comparable] struct {
	Slice Slice[C]
	Name  string
	Tag   uint64
}

// Find returns the live slice that holds all n bytes from off in a chunk. It
// pauses the caches and walks the chunk, so it is not for a hot loop.
func (p *Pool[C]) Find(chunk C, off, n int64) (Info[C], bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopCaches()
	for _, c := range p.chunks {
		if c == nil || c.handle != chunk || off < c.off || off >= c.off+c.size || n < 0 {
			continue
		}
		for s := range p.spans(c) {
			if i := (off - s.slots[0].off) / s.size << s.spread; off >= s.slots[0].off && i < int64(len(s.slots)) {
				slot := &s.slots[i]
				if note := p.notes[slot]; !note.freed && off < slot.off+slot.size && n <= slot.off+slot.size-off {
					return Info[C]{Slice[C]{p, slot, slot.state.Load() &^ noted}, note.name, note.tag}, true
				}
			}
		}
	}
	return Info[C]{}, false
}

func (p *Pool[C]) spans(c *chunk[C]) iter.Seq[*span] {
	return func(yield func(*span) bool) {
		if c.sole != nil {
			yield(c.sole)
		}
		for b := range p.blocks.Blocks(c.first) {
			if int(b) < len(p.owners) && p.owners[b] != nil && !yield(p.owners[b]) {
				return
			}
		}
	}
}

// inUse yields the slots that are live or held. It needs the lock throughout.
func (p *Pool[C]) inUse() iter.Seq[*slot] {
	return func(yield func(*slot) bool) {
		p.stopCaches()
		for _, c := range p.chunks {
			if c == nil {
				continue
			}
			for s := range p.spans(c) {
				for i := range s.slots {
					if s.slots[i].size >= 0 && !yield(&s.slots[i]) {
						return
					}
				}
			}
		}
	}
}

// sampled picks a slice with a chance in proportion to its size.
func (p *Pool[C]) sampled(n int64) bool {
	return p.opt.SampleBytes > 0 && rand.Int64N(p.opt.SampleBytes) < n
}

// A Sample stands for the live slices that were allocated from one stack.
type Sample struct {
	Stack         []uintptr // as from [runtime.Callers]
	Slices, Bytes int64     // estimated
}

// Samples returns a sample for each live slice whose stack was recorded.
func (p *Pool[C]) Samples() (samples []Sample) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for s, n := range p.notes {
		switch {
		case n.stack == nil:
		case p.opt.Debug || s.size >= p.opt.SampleBytes:
			samples = append(samples, Sample{slices.Clone(n.stack), 1, s.size})
		default:
			samples = append(samples, Sample{slices.Clone(n.stack), (p.opt.SampleBytes + s.size/2) / s.size, p.opt.SampleBytes})
		}
	}
	return samples
}

// leaks describes what is still in use, or returns nil.
func (p *Pool[C]) leaks() error {
	const listed = 20
	var list strings.Builder
	var count, bytes int64
	for r := range p.inUse() {
		count++
		bytes += r.size
		if count <= listed {
			p.notes[r].describe(&list, r.size)
		}
	}
	if count == 0 {
		return nil
	}
	if count > listed {
		fmt.Fprintf(&list, "\n  and %d more", count-listed)
	}
	return fmt.Errorf("%w: %s in %d allocations:%s", ErrLeaked, units.Bytes(bytes), count, list.String())
}

func (n note) describe(w *strings.Builder, size int64) {
	fmt.Fprintf(w, "\n  %d bytes", size)
	if n.name != "" {
		fmt.Fprintf(w, " %q", n.name)
	}
	if n.tag != 0 {
		fmt.Fprintf(w, ", tag %d", n.tag)
	}
	if n.holds > 0 {
		fmt.Fprintf(w, ", holds: %d", n.holds)
	}
	frames := runtime.CallersFrames(n.stack)
	for more := len(n.stack) > 0; more; {
		var f runtime.Frame
		f, more = frames.Next()
		fmt.Fprintf(w, "\n      %s\n          %s:%d", f.Function, f.File, f.Line)
	}
}
