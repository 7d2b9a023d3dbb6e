package team

import (
	"sync"
	"sync/atomic"
	"time"
)

// spinFor bounds the wait before a worker sleeps. It is several times what
// waking a thread costs, so that one late worker does not put all to sleep.
const spinFor = 200 * time.Microsecond

// A barrier counts arrivals, and the last to arrive starts the next round.
type barrier struct {
	size int32
	spin bool

	_       [128]byte
	arrived atomic.Int32
	_       [128]byte

	// state is twice the round, plus 1 once abandoned. Waiters only read its
	// line, so they do not slow down those who are still arriving.
	state    atomic.Uint32
	sleepers atomic.Int32
	_        [128]byte

	mu   sync.Mutex
	wake sync.Cond
}

func (b *barrier) reset(size int, spin bool) {
	b.size, b.spin = int32(size), spin
	b.arrived.Store(0)
	b.state.Store(0)
}

// wait reports whether all arrived. If not, some worker has left the run.
func (b *barrier) wait() bool {
	// The round cannot end before this worker arrives, so reading it first is safe.
	round := b.state.Load() &^ 1
	if b.arrived.Add(1) == b.size {
		b.arrived.Store(0)
		b.state.Add(2)
		b.rouse()
		return true
	}
	if !b.spin || !b.spinWhile(round) {
		b.mu.Lock()
		b.sleepers.Add(1)
		for b.state.Load() == round {
			b.wake.Wait()
		}
		b.sleepers.Add(-1)
		b.mu.Unlock()
	}
	return b.state.Load()&^1 != round
}

// spinWhile reports whether the state changed within the time allowed.
func (b *barrier) spinWhile(state uint32) bool {
	var start time.Time
	for {
		for range 128 {
			if b.state.Load() != state {
				return true
			}
			pause()
		}
		if start.IsZero() {
			start = time.Now()
		} else if time.Since(start) > spinFor {
			return false
		}
	}
}

func (b *barrier) abandon() {
	b.state.Or(1)
	b.rouse()
}

// rouse follows a change of state. A sleeper counts itself before it reads the
// state, so either it sees the change or rouse sees it.
func (b *barrier) rouse() {
	if b.sleepers.Load() > 0 {
		b.mu.Lock()
		b.wake.Broadcast()
		b.mu.Unlock()
	}
}
