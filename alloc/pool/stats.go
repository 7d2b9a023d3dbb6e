package pool

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/nearmem/nearmem/internal/units"
)

// Usage counts one kind of chunk. In bytes,
//
//	Requested <= InUse <= Committed <= Reserved
type Usage struct {
	Requested int64 // what callers asked for
	InUse     int64 // the same after rounding
	Committed int64 // taken from storage: in use, cached or idle
	Reserved  int64 // the size of the chunks
	Peak      int64 // the most ever committed
	Slices    int64 // live or held
	Chunks    int64
}

// Stats is a pool's state at one moment.
type Stats struct {
	Pooled Usage // shared chunks
	Direct Usage // chunks that one slice has to itself
	Total  Usage // both; its Peak is that of the sum
	Limit  int64 // on committed bytes, or 0
	Sizes  []SizeStats
}

// SizeStats counts the allocations ever made of more than half of Size and up
// to Size bytes, after rounding. A miss is one that had to ask storage.
type SizeStats struct {
	Size, Hits, Misses int64
}

type counts struct {
	pooled, direct Usage // Slices and InUse include what the caches hold
	carved         int64 // bytes of shared chunks that spans cover
	peak           int64
	allocs, misses [64]int64 // by sizeBucket
}

func (p *Pool[C]) usage(dedicated bool) *Usage {
	if dedicated {
		return &p.direct
	}
	return &p.pooled
}

func (p *Pool[C]) committed() int64 { return p.pooled.Committed + p.direct.Committed }

func (p *Pool[C]) countCommitted(c *chunk[C], n int64) {
	u := p.usage(c.dedicated)
	c.committed += n
	u.Committed += n
	u.Peak, p.peak = max(u.Peak, u.Committed), max(p.peak, p.committed())
}

// Stats returns exact counts. It pauses the caches for some microseconds, so it
// belongs in a metrics scrape and not in a loop.
func (p *Pool[C]) Stats() Stats {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stopCaches()
	for _, c := range p.caches {
		p.collect(c)
	}
	s := Stats{Pooled: p.pooled, Direct: p.direct, Limit: p.opt.Limit}
	for _, c := range p.caches {
		for _, b := range c.bins {
			for _, r := range b.slots {
				s.Pooled.Slices--
				s.Pooled.InUse -= p.spanOf(r).size
			}
		}
	}
	s.Total = s.Pooled.plus(s.Direct)
	s.Total.Peak = p.peak
	for i, n := range p.allocs {
		if n > 0 {
			s.Sizes = append(s.Sizes, SizeStats{1 << i, n - p.misses[i], p.misses[i]})
		}
	}
	return s
}

func (u Usage) plus(v Usage) Usage {
	return Usage{u.Requested + v.Requested, u.InUse + v.InUse, u.Committed + v.Committed, u.Reserved + v.Reserved,
		u.Peak + v.Peak, u.Slices + v.Slices, u.Chunks + v.Chunks}
}

// Pressure returns the share of the limit that would be committed with n more
// bytes: above 1 they would not fit without a trim. With no limit it is 0.
func (p *Pool[C]) Pressure(n int64) float64 {
	if p.opt.Limit == 0 {
		return 0
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	return (float64(p.committed()) + float64(n)) / float64(p.opt.Limit)
}

// String returns a report for people.
func (s Stats) String() string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', tabwriter.AlignRight)
	fmt.Fprint(w, "\trequested\tin use\tcommitted\tpeak\treserved\tslices\tchunks\t\n")
	for i, u := range []Usage{s.Pooled, s.Direct, s.Total} {
		fmt.Fprintf(w, "%s\t", []string{"pooled", "direct", "total"}[i])
		for _, n := range []int64{u.Requested, u.InUse, u.Committed, u.Peak, u.Reserved} {
			fmt.Fprintf(w, "%s\t", units.Bytes(n))
		}
		fmt.Fprintf(w, "%d\t%d\t\n", u.Slices, u.Chunks)
	}
	if s.Limit > 0 {
		fmt.Fprintf(w, "limit\t\t\t%s\t\n", units.Bytes(s.Limit))
	}
	fmt.Fprint(w, "\nup to\thits\tmisses\t\n")
	for _, size := range s.Sizes {
		fmt.Fprintf(w, "%s\t%d\t%d\t\n", units.Bytes(size.Size), size.Hits, size.Misses)
	}
	_ = w.Flush() // A strings.Builder does not fail.
	return b.String()
}
