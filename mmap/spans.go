package mmap

import (
	"slices"
	"sort"
)

// A span is the offsets from lo up to but excluding hi.
type span struct{ lo, hi int }

// spans is a set of offsets: sorted, and neither overlapping nor touching.
type spans []span

// touching returns the indexes of the spans that overlap or touch s.
func (ss spans) touching(s span) (i, j int) {
	return sort.Search(len(ss), func(i int) bool { return ss[i].hi >= s.lo }),
		sort.Search(len(ss), func(i int) bool { return ss[i].lo > s.hi })
}

func (ss *spans) add(s span) {
	i, j := ss.touching(s)
	if i < j {
		s = span{min(s.lo, (*ss)[i].lo), max(s.hi, (*ss)[j-1].hi)}
	}
	*ss = slices.Replace(*ss, i, j, s)
}

func (ss *spans) remove(s span) {
	if i, j := ss.touching(s); i < j {
		ends := []span{{(*ss)[i].lo, s.lo}, {s.hi, (*ss)[j-1].hi}}
		*ss = slices.Replace(*ss, i, j, slices.DeleteFunc(ends, func(s span) bool { return s.lo >= s.hi })...)
	}
}

// gaps returns the parts of s that are not in the set.
func (ss spans) gaps(s span) spans {
	gaps := spans{s}
	i, j := ss.touching(s)
	for _, have := range ss[i:j] {
		gaps.remove(have)
	}
	return gaps
}

func (ss spans) total() (n int) {
	for _, s := range ss {
		n += s.hi - s.lo
	}
	return n
}
