// Package mmap manages address space outside the Go heap.
//
//	         Reserve              Commit
//	nothing ---------> reserved ----------> committed
//	        <---------          <----------
//	          Close               Release
//
// Only committed memory may be touched. It is resident, starts out zero, and is
// never scanned by the garbage collector: store no Go pointer in it.
//
// Ranges outside a region and calls after Close are always caught. Touching
// memory that is not committed is not. This package knows nothing of nodes or
// cgroup limits; package numa commits with both in mind.
package mmap

import (
	"errors"
	"fmt"
	"sync"

	"github.com/nearmem/nearmem/internal/bridge"
	"github.com/nearmem/nearmem/internal/errs"
	"github.com/nearmem/nearmem/internal/procmaps"
	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
)

// Errors to test for with [errors.Is]. Packages that export an error of the
// same name export the same error.
var (
	ErrNoMemory = errs.ErrNoMemory // the system, a node, a pool or a limit has no room
	ErrInvalid  = errs.ErrInvalid  // a size, range, alignment or option makes no sense
	ErrClosed   = errs.ErrClosed
)

func init() { bridge.ReserveNear, bridge.CommitFunc = reserveNear, (*Region).commitFunc }

// maxSize is beyond any address space, and keeps sums of sizes from overflowing.
const maxSize = 1 << 56

// Options shape a reservation.
type Options struct {
	// Align is a power of two that the region's address is a multiple of. A
	// region that can hold a huge page is aligned to one anyway.
	Align int

	// Pages is the page size to try first.
	Pages Pages

	// RequirePages makes it an error, instead of a fall back to the next smaller
	// size, when explicit huge pages run out or transparent ones are turned off.
	RequirePages bool

	// Lock keeps committed memory from being swapped out.
	Lock bool
}

// A Region is a range of reserved address space with an inaccessible page on
// each side. Its methods are safe for concurrent use.
type Region struct {
	mapping []byte // with the guards and the slack for alignment
	mem     []byte // whole pages
	size    int
	opt     Options // Pages is what the system agreed to

	mu        sync.Mutex
	closed    bool
	open      int // mem[:open] is accessible; one boundary keeps the region at a few mappings
	committed spans

	demotedMu sync.Mutex
	demoted   map[int]Pages // explicit huge pages that fell back, by offset / 2 MiB
}

// Reserve takes size bytes of address space and no memory.
func Reserve(size int, o Options) (*Region, error) { return reserveNear(-1, size, o) }

// reserveNear is Reserve with a preferred node, or -1, for Windows, which takes
// one only at this point. Other systems ignore it.
func reserveNear(node, size int, o Options) (*Region, error) {
	fail := func(err error) (*Region, error) {
		return nil, fmt.Errorf("mmap: reserve %s: %w", units.Bytes(size), err)
	}
	switch {
	case size <= 0:
		return fail(fmt.Errorf("%w: the size must be positive", ErrInvalid))
	case size > maxSize:
		return fail(fmt.Errorf("%w: larger than the address space", ErrNoMemory))
	case o.Align != 0 && (!units.PowerOfTwo(o.Align) || o.Align > maxSize):
		return fail(fmt.Errorf("%w: alignment %d is not a power of two within the address space", ErrInvalid, o.Align))
	case o.Pages < Transparent || o.Pages > Huge1G:
		return fail(fmt.Errorf("%w: unknown page size %d", ErrInvalid, int(o.Pages)))
	}
	for {
		r, err := reserve(node, size, o)
		if err == nil {
			return r, nil
		}
		if o.RequirePages || o.Pages == Base || errors.Is(err, ErrNoMemory) && !o.Pages.explicit() {
			return fail(err)
		}
		o.Pages = o.Pages.smaller()
	}
}

func reserve(node, size int, o Options) (*Region, error) {
	if o.Pages == Transparent && !sys.Transparent() {
		return nil, fmt.Errorf("transparent huge pages: %w (see /sys/kernel/mm/transparent_hugepage/enabled)", errors.ErrUnsupported)
	}
	page := sys.PageSize()
	n, align := units.RoundUp(size, o.Pages.grain()), max(o.Align, o.Pages.grain())
	if n >= sys.HugeSize() {
		align = max(align, sys.HugeSize())
	}
	mapping, err := sys.Reserve(n+align+page, node)
	if err != nil {
		return nil, fmt.Errorf("%w: no address space: %w (see ulimit -v and vm.max_map_count)", ErrNoMemory, err)
	}
	base := int(sys.Addr(mapping))
	start := units.RoundUp(base+page, align) - base
	r := &Region{mapping: mapping, mem: mapping[start : start+n : start+n], size: size, opt: o}
	if o.Pages.explicit() {
		r.open, err = n, sys.Remap(r.mem, o.Pages.Size())
	} else {
		_ = sys.AdviseHuge(r.mem, o.Pages == Transparent) // Only advice, and absent from some kernels.
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("%v pages: %w: %w", o.Pages, errors.ErrUnsupported, err), sys.Unmap(mapping))
	}
	return r, nil
}

// Bytes returns the whole region, committed or not. It is invalid after Close.
func (r *Region) Bytes() []byte { return r.mem[:r.size:r.size] }

// Pages returns the page size that commits try first. [Region.Residency] tells what
// they really got.
func (r *Region) Pages() Pages { return r.opt.Pages }

// Committed returns the number of committed bytes.
func (r *Region) Committed() int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return int64(r.committed.total())
}

// Residency is the system's account of some memory, in bytes.
type Residency struct {
	Resident int64
	Huge     int64 // the part of Resident in huge pages of any kind
}

// Residency asks the system how much of the region is resident, and in what pages.
// Only Linux answers.
func (r *Region) Residency() (Residency, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return Residency{}, fmt.Errorf("mmap: residency: %w", ErrClosed)
	}
	lo := sys.Addr(r.mem)
	mappings, err := procmaps.Ranges("/proc/self/smaps", lo, lo+uintptr(len(r.mem)))
	if err != nil {
		return Residency{}, fmt.Errorf("mmap: residency: %w: %w", errors.ErrUnsupported, err)
	}
	var u Residency
	for _, m := range mappings {
		u.Resident += m.Resident
		u.Huge += m.Transparent + m.Explicit
	}
	return u, nil
}

// Close unmaps the region.
func (r *Region) Close() error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return fmt.Errorf("mmap: close: %w", ErrClosed)
	}
	r.closed, r.committed = true, nil
	if err := sys.Unmap(r.mapping); err != nil {
		return fmt.Errorf("mmap: unmap %s: %w", units.Bytes(r.size), err)
	}
	return nil
}
