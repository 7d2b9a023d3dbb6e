package numa

import (
	"fmt"
	"sync"
	"time"

	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/topology"
)

// room looks before each commit, because a cgroup's limit and a full machine
// kill under any policy. There is one for the process, as there is one limit.
var room headroom

// margin is left for page tables, the Go heap and whoever else is allocating.
const margin = 16 * units.MiB

// A look costs more than committing a huge page does, so one look is good for a
// quarter of the room that it found, for this long.
const lookLifetime = 20 * time.Millisecond

type headroom struct {
	mu       sync.Mutex
	inFlight int64 // taken, and perhaps not yet visible in the kernel's counts
	credit   int64
	machine  *topology.Machine // that the credit is for
	looked   time.Time
}

// host stands in for a replayed machine, whose memory is not the one at stake.
var host = sync.OnceValues(topology.Probe)

// check fails if n more bytes do not fit.
func (h *headroom) check(m *topology.Machine, n int64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.ensure(m, n)
}

// take is check for bytes that are about to be committed. Call done afterwards.
func (h *headroom) take(m *topology.Machine, n int64) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := h.ensure(m, n); err != nil {
		return err
	}
	h.credit -= n
	h.inFlight += n
	return nil
}

func (h *headroom) done(n int64) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.inFlight -= n
}

func (h *headroom) ensure(m *topology.Machine, n int64) error {
	if n <= 0 || m == h.machine && n <= h.credit && time.Since(h.looked) < lookLifetime {
		return nil
	}
	live := m
	if !m.Live() {
		var err error
		if live, err = host(); err != nil {
			return err
		}
	}
	mem := live.Memory()
	if mem.Available < 0 {
		mem.Available = 1 << 62 // The system does not say; let it decide.
	}
	free := max(mem.Available-h.inFlight-margin, 0)
	h.machine, h.credit, h.looked = m, free/4, time.Now()
	switch {
	case n <= free:
		return nil
	case mem.Available == mem.Cgroup:
		return fmt.Errorf("%w: the cgroup's memory limit leaves %s; raise the limit or free memory", ErrNoMemory, units.Bytes(free))
	}
	return fmt.Errorf("%w: nodes %v have %s available; free some memory", ErrNoMemory, live.MemoryNodes(), units.Bytes(free))
}
