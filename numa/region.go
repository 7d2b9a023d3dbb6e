package numa

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/nearmem/nearmem/internal/bridge"
	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/mmap"
	"github.com/nearmem/nearmem/topology"
)

var (
	reserveNear = bridge.ReserveNear.(func(node, size int, o mmap.Options) (*mmap.Region, error))
	commitFunc  = bridge.CommitFunc.(func(r *mmap.Region, off, n int, populate func([]byte, mmap.Pages) error) error)
)

// Options shape a placed reservation.
type Options struct {
	mmap.Options

	// NoBind leaves placement to the kernel. The policy is still checked.
	NoBind bool
}

// A Placement says how a region or a heap places its memory.
type Placement struct {
	Policy    Policy
	Mechanism Mechanism
	Enforced  bool       // whether the kernel keeps to the policy after the commit
	Pages     mmap.Pages // the page size that commits try first
	Spilled   int64      // bytes ever committed on another node than the one asked for
	Demoted   int64      // bytes ever committed in smaller pages because a pool of explicit ones was short
}

// A Region is reserved address space whose commits follow a policy. Its methods
// are safe for concurrent use.
type Region struct {
	mem       *mmap.Region
	machine   *topology.Machine
	mechanism Mechanism
	target
	spilled, demoted atomic.Int64
	end              atomic.Int64 // of the page that holds the last byte, in the size that it was committed in

	mu     sync.Mutex // held while pages are placed, so that counts before and after compare
	closed bool
}

// A target is a policy with its nodes.
type target struct {
	policy Policy
	nodes  []int
}

// Reserve takes size bytes of address space on m and no memory.
func Reserve(m *topology.Machine, p Policy, size int, o Options) (*Region, error) {
	if m == nil {
		return nil, fmt.Errorf("numa: reserve: %w: no machine (call topology.Probe)", ErrInvalid)
	}
	nodes, err := p.resolve(m)
	if err != nil {
		return nil, fmt.Errorf("numa: %v: %w", p, err)
	}
	binding := m.Live() && m.NUMA() && !o.NoBind
	if binding && len(nodes) > 1 && o.Pages == mmap.Transparent && !o.RequirePages && size < 8*len(nodes)*sys.HugeSize() {
		o.Pages = mmap.Base // Too few huge pages to deal out evenly.
	}
	near := -1
	if binding && len(nodes) == 1 {
		near = nodes[0]
	}
	mem, err := reserveNear(near, size, o.Options)
	if err != nil {
		return nil, err
	}
	r := &Region{mem: mem, machine: m, mechanism: None, target: target{p, nodes}}
	if binding {
		// Trying the call is the only way to know whether it is allowed.
		err := r.rest(r.pages(0, size))
		switch {
		case err == nil:
			r.mechanism = Mbind
		case errors.Is(err, errors.ErrUnsupported) && near >= 0 && runtime.GOOS == "windows":
			r.mechanism = VirtualAllocExNuma
		case errors.Is(err, errors.ErrUnsupported):
			r.mechanism = FirstTouch
		default:
			return nil, errors.Join(fmt.Errorf("numa: %v: %w (has the cpuset changed since the probe?)", p, err), mem.Close())
		}
	}
	return r, nil
}

// pages returns the whole pages that hold a valid range of the region.
func (r *Region) pages(off, n int) []byte {
	grain := sys.PageSize()
	if explicit(r.mem.Pages()) {
		grain = r.mem.Pages().Size()
	}
	return sys.Extend(r.mem.Bytes(), units.RoundUp(off+n, grain))[units.RoundDown(off, grain):]
}

func explicit(p mmap.Pages) bool { return p == mmap.Huge2M || p == mmap.Huge1G }

// Bytes returns the whole region, committed or not. It is invalid after Close.
func (r *Region) Bytes() []byte { return r.mem.Bytes() }

// Placement reports how the region places memory.
func (r *Region) Placement() Placement {
	return Placement{r.policy, r.mechanism, r.mechanism == Mbind, r.mem.Pages(), r.spilled.Load(), r.demoted.Load()}
}

// Residency asks the system how much of the region is resident, and in what pages.
func (r *Region) Residency() (mmap.Residency, error) { return r.mem.Residency() }

// Commit makes the pages that hold n bytes from off resident, following the
// policy. What is already committed keeps its contents and its place. After an
// error nothing more is committed than before.
func (r *Region) Commit(off, n int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed || off < 0 || n <= 0 || n > len(r.Bytes())-off {
		return r.mem.Commit(off, n) // It names the fault.
	}
	c := commit{Region: r}
	err := c.run(off, n)
	if err != nil {
		return fmt.Errorf("numa: %v: %w", r.policy, err)
	}
	r.spilled.Add(c.spilled.Load())
	r.demoted.Add(c.demoted.Load())
	return nil
}

// Release gives back the pages that lie wholly within n bytes from off.
func (r *Region) Release(off, n int) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.mem.Release(off, n)
}

// Close unmaps the region.
func (r *Region) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.closed = true
	return r.mem.Close()
}
