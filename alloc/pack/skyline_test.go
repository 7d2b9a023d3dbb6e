package pack

import (
	"context"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAPassIsNotQuadratic(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes a second or two")
	}
	const n = 200_000
	r, buffers := rand.New(rand.NewPCG(1, 2)), make([]Buffer, n)
	for i := range buffers {
		start := r.Int64N(n)
		buffers[i] = Buffer{start, start + 1 + r.Int64N(n), 1 + r.Int64N(1<<20)}
	}
	p := newProblem(buffers, 64)
	s, urgency := newSkyline(p), make([]float32, n)
	for i, it := range p.items {
		urgency[i] = float32(it.hi-it.lo) * float32(it.size)
	}
	assert.Less(t, float64(s.build(t.Context(), urgency)), 1.2*float64(p.bound))
	whole := s.steps
	assert.Less(t, whole, int64(1000*n))

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	assert.EqualValues(t, int64(math.MaxInt64), s.build(ctx, urgency))
	assert.Less(t, s.steps-whole, whole/10)
}
