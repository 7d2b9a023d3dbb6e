package pack

import (
	"context"
	"math"
	"math/bits"
)

// A skyline fills the range from the bottom. It takes the lowest level stretch
// of sections, and puts there the most urgent item that lies within it. If there
// is none, the stretch is given up as far as its lower neighbour.
type skyline struct {
	*problem
	steps int64

	offsets []int64 // the result, by item

	// The stretches, each under its first section.
	height     []int64
	prev, next []int32
	queue      []level // a heap, in which outdated entries are skipped

	// A tree over the items that are not placed yet.
	first   []int32 // the first item that starts in each section or later
	urgency []float32
	ends    []int32 // the least hi
	leaves  int
	found   int

	// A look for the most urgent item can visit most of the tree. So that a pass is
	// not quadratic, it settles for the best so far after so many steps.
	patience, stop int64
}

type level struct {
	height int64
	at     int32
}

const gone = -1

func newSkyline(p *problem) *skyline {
	n := len(p.load)
	s := &skyline{
		problem: p, offsets: make([]int64, len(p.items)), leaves: 1 << bits.Len(uint(len(p.items))),
		height: make([]int64, n+1), prev: make([]int32, n+1), next: make([]int32, n+1), first: make([]int32, n+1),
	}
	s.patience = max(stepsPerEffort/int64(len(p.items)), 256)
	s.urgency, s.ends = make([]float32, 2*s.leaves), make([]int32, 2*s.leaves)
	for at, i := 0, 0; at <= n; at++ {
		for i < len(p.items) && int(p.items[i].lo) < at {
			i++
		}
		s.first[at] = int32(i)
	}
	return s
}

// build places every item, given a positive urgency for each, and returns the size.
// If ctx ends first, that is math.MaxInt64.
func (s *skyline) build(ctx context.Context, urgency []float32) (size int64) {
	for i := range s.leaves {
		s.urgency[s.leaves+i], s.ends[s.leaves+i] = 0, math.MaxInt32
		if i < len(s.items) {
			s.urgency[s.leaves+i], s.ends[s.leaves+i] = urgency[i], s.items[i].hi
		}
	}
	for i := s.leaves - 1; i > 0; i-- {
		s.pull(i)
	}
	end := int32(len(s.load))
	s.height[end], s.queue = math.MaxInt64, s.queue[:0]
	s.prev[0], s.next[0] = end, end
	s.settle(0, 0)
	for left := len(s.items); left > 0; {
		l := s.pop()
		if s.height[l.at] != l.height {
			continue
		}
		lo, hi := l.at, s.next[l.at]
		i := s.mostUrgent(lo, hi)
		if i < 0 {
			s.settle(lo, min(s.height[s.prev[lo]], s.height[hi]))
			continue
		}
		it := s.items[i]
		s.offsets[i], size, left = l.height, max(size, l.height+it.size), left-1
		if left%4096 == 0 && ctx.Err() != nil {
			return math.MaxInt64
		}
		s.remove(i)
		if it.hi < hi {
			s.split(lo, it.hi)
			s.push(level{l.height, it.hi})
		}
		if it.lo > lo {
			s.split(lo, it.lo)
			s.push(l)
		}
		s.settle(it.lo, l.height+it.size)
	}
	return size
}

// split starts a new stretch at a section of the stretch lo.
func (s *skyline) split(lo, at int32) {
	s.height[at], s.prev[at], s.next[at] = s.height[lo], lo, s.next[lo]
	s.prev[s.next[lo]], s.next[lo] = at, at
}

// settle gives a stretch its new height and joins it to neighbours of the same.
func (s *skyline) settle(at int32, height int64) {
	s.height[at] = height
	if s.height[s.next[at]] == height {
		s.join(at)
	}
	if s.height[s.prev[at]] == height {
		s.join(s.prev[at])
	} else {
		s.push(level{height, at})
	}
}

func (s *skyline) join(at int32) {
	next := s.next[at]
	s.next[at], s.prev[s.next[next]], s.height[next] = s.next[next], at, gone
}

func (s *skyline) push(l level) {
	s.queue = append(s.queue, l)
	i := len(s.queue) - 1
	for ; i > 0 && s.queue[(i-1)/2].height > l.height; i = (i - 1) / 2 {
		s.queue[i] = s.queue[(i-1)/2]
	}
	s.queue[i] = l
}

func (s *skyline) pop() level {
	top, n := s.queue[0], len(s.queue)-1
	last, i := s.queue[n], 0
	for child := 1; child < n; i, child = child, 2*child+1 {
		if child+1 < n && s.queue[child+1].height < s.queue[child].height {
			child++
		}
		if s.steps++; last.height <= s.queue[child].height {
			break
		}
		s.queue[i] = s.queue[child]
	}
	s.queue[i], s.queue = last, s.queue[:n]
	return top
}

func (s *skyline) pull(i int) {
	a, b := s.urgency[2*i], s.urgency[2*i+1]
	if b > a {
		a = b
	}
	s.urgency[i], s.ends[i] = a, min(s.ends[2*i], s.ends[2*i+1])
	s.steps++
}

func (s *skyline) remove(item int) {
	i := s.leaves + item
	s.urgency[i], s.ends[i] = 0, math.MaxInt32
	for i /= 2; i > 0; i /= 2 {
		s.pull(i)
	}
}

// mostUrgent returns an item within the sections from lo to hi, or a negative number.
func (s *skyline) mostUrgent(lo, hi int32) int {
	s.found = 0 // Whose urgency is 0.
	s.stop = s.steps + s.patience
	for l, r := s.leaves+int(s.first[lo]), s.leaves+int(s.first[hi]); l < r; l, r = (l+1)/2, r/2 {
		if l%2 == 1 {
			s.descend(l, hi)
		}
		if r%2 == 1 {
			s.descend(r-1, hi)
		}
	}
	return s.found - s.leaves
}

func (s *skyline) descend(i int, hi int32) {
	s.steps++
	switch {
	case s.ends[i] > hi || s.urgency[i] <= s.urgency[s.found] || s.found != 0 && s.steps > s.stop:
	case i >= s.leaves:
		s.found = i
	case s.urgency[2*i] >= s.urgency[2*i+1]:
		s.descend(2*i, hi)
		s.descend(2*i+1, hi)
	default:
		s.descend(2*i+1, hi)
		s.descend(2*i, hi)
	}
}
