// Package pack plans a graph's buffers offline: given every buffer's lifetime,
// it finds offsets in one range that is as small as it can make it.
//
//	lifetimes --> sections --> greedy passes --> search --> offsets
//	              (times that   (a few natural    (until the lower bound,
//	               matter)       priorities)       or a fixed effort)
//
// Effort is counted in steps and not in time, so equal input gives equal offsets
// on every machine.
package pack

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/nearmem/nearmem/internal/errs"
	"github.com/nearmem/nearmem/internal/units"
)

// ErrInvalid matches the error for a buffer or an option that makes no sense.
var ErrInvalid = errs.ErrInvalid

// Limits on the input, which keep every sum in range.
const (
	maxBuffers = 1 << 24
	maxTotal   = 1 << 62
)

// A Buffer is live from Start up to but excluding End, in any unit of time.
type Buffer struct {
	Start, End int64
	Size       int64
}

// Options tune the search. The zero value suits most graphs.
type Options struct {
	// Align is a power of two that offsets and sizes are multiples of. The default is 64.
	Align int64

	// Effort scales the search: 1, the default, is about a second's work. A
	// negative value stops after the first greedy pass.
	Effort float64
}

// A Plan places buffers so that no two that are live together overlap.
type Plan struct {
	Offsets []int64 // in the order of the input; 0 for a buffer that is empty or never live
	Size    int64   // of the range

	// LowerBound is the most that is ever live at once. No plan is smaller.
	LowerBound int64
}

// Solve plans up to 16 million buffers. When ctx ends, it returns the best plan
// found so far, and no error. The first greedy pass always runs to its end, which
// takes some seconds for each million buffers.
func Solve(ctx context.Context, buffers []Buffer, o Options) (Plan, error) {
	o.Align, o.Effort = cmp.Or(o.Align, 64), cmp.Or(o.Effort, 1)
	if !units.PowerOfTwo(o.Align) || len(buffers) > maxBuffers {
		return Plan{}, fmt.Errorf("pack: %w: want an alignment that is a power of two and up to %d buffers, not %d and %d",
			ErrInvalid, maxBuffers, o.Align, len(buffers))
	}
	var total int64
	for i, b := range buffers {
		if b.Size < 0 || b.End < b.Start {
			return Plan{}, fmt.Errorf("pack: buffer %d: %w: size %d from %d to %d", i, ErrInvalid, b.Size, b.Start, b.End)
		}
		if b.Size > maxTotal-total-o.Align {
			return Plan{}, fmt.Errorf("pack: buffer %d: %w: the sum of the sizes overflows", i, ErrInvalid)
		}
		total += units.RoundUp(b.Size, o.Align)
	}
	p := newProblem(buffers, o.Align)
	plan := Plan{Offsets: make([]int64, len(buffers)), LowerBound: p.bound}
	for i, off := range p.search(ctx, o.Effort) {
		it := p.items[i]
		plan.Offsets[it.input], plan.Size = off, max(plan.Size, off+it.size)
	}
	return plan, nil
}

// An item is a buffer that is live in the sections from lo up to but excluding hi.
type item struct {
	lo, hi int32
	input  int32
	size   int64
}

// A problem has time cut into sections, one for each largest set of buffers that
// are live together. Two buffers overlap in time exactly if they share a section.
type problem struct {
	items []item  // by lo
	load  []int64 // live bytes in each section
	bound int64
}

func newProblem(buffers []Buffer, align int64) *problem {
	p := new(problem)
	for i, b := range buffers {
		if b.Size > 0 && b.Start < b.End {
			p.items = append(p.items, item{input: int32(i), size: units.RoundUp(b.Size, align)})
		}
	}
	slices.SortStableFunc(p.items, func(a, b item) int { return cmp.Compare(buffers[a.input].Start, buffers[b.input].Start) })
	ending := make([]*item, len(p.items))
	for i := range p.items {
		ending[i] = &p.items[i]
	}
	slices.SortFunc(ending, func(a, b *item) int { return cmp.Compare(buffers[a.input].End, buffers[b.input].End) })
	var live int64
	started := 0
	for _, it := range ending {
		before := started
		for ; started < len(p.items) && buffers[p.items[started].input].Start < buffers[it.input].End; started++ {
			p.items[started].lo = int32(len(p.load))
			live += p.items[started].size
		}
		if started > before { // The first end after a start closes a section.
			p.load, p.bound = append(p.load, live), max(p.bound, live)
		}
		it.hi = int32(len(p.load))
		live -= it.size
	}
	return p
}
