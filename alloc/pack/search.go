package pack

import (
	"context"
	"math"
	"math/rand/v2"
	"slices"
)

const (
	stepsPerEffort = 60e6 // of the skyline's inner loops

	// After this many rounds the search goes back to the best urgencies so far.
	roundsPerTry = 100
)

// rules give an item its first urgency, from its share of all time and of the
// bound. Each is the best by far on some kind of graph.
var rules = []func(span, size float64) float64{
	func(span, size float64) float64 { return span * size },
	func(span, size float64) float64 { return span + size/1024 },
	func(span, size float64) float64 { return size + span/1024 },
	func(span, size float64) float64 { return size * math.Sqrt(span) },
}

// search returns each item's offset. After trying the rules, it keeps making the
// items that stick out more urgent, so that the next pass places them lower.
func (p *problem) search(ctx context.Context, effort float64) (best []int64) {
	if len(p.items) == 0 {
		return nil
	}
	s, urgency := newSkyline(p), make([]float32, len(p.items))
	var bestSize int64
	var bestUrgency []float32
	try := func() (more bool) {
		pass := ctx
		if best == nil { // Without the first there is no plan.
			pass = context.WithoutCancel(ctx)
		}
		if size := s.build(pass, urgency); best == nil || size < bestSize {
			best, bestSize, bestUrgency = append(best[:0], s.offsets...), size, append(bestUrgency[:0], urgency...)
		}
		return bestSize > p.bound && float64(s.steps) < effort*stepsPerEffort && ctx.Err() == nil
	}
	for _, rule := range rules {
		for i, it := range p.items {
			urgency[i] = float32(rule(float64(it.hi-it.lo)/float64(len(p.load)), float64(it.size)/float64(p.bound)))
		}
		if !try() {
			return best
		}
	}
	r := rand.New(rand.NewPCG(1, 1))
	for round := 0; ; round++ {
		offsets := s.offsets
		if round%roundsPerTry == 0 {
			offsets = best
			most := slices.Max(bestUrgency)
			for i, u := range bestUrgency {
				urgency[i] = max(u/most, 1e-30)
			}
		}
		aim := p.bound + (bestSize-p.bound)/2
		for i, it := range p.items {
			if offsets[i]+it.size > aim {
				// The factor is made from integers, so that no processor's fused
				// multiply-add can change the result.
				urgency[i] = min(urgency[i]*float32(1024+r.IntN(2048))/1024, 1e30)
			}
		}
		if !try() {
			return best
		}
	}
}
