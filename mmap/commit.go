package mmap

import (
	"errors"
	"fmt"

	"github.com/nearmem/nearmem/internal/parallel"
	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
)

// pieceSize is how much one system call faults in. The call holds the lock on
// the address space, which every mmap in the process then waits for.
const pieceSize = 4 * units.MiB

// demotionGrain is the grain at which a region remembers page sizes.
const demotionGrain = 2 * units.MiB

// A piece is a span with one page size.
type piece struct {
	span
	pages Pages
}

// Commit makes the pages that hold n bytes from off resident, on several
// threads if there are many. What is already committed keeps its contents. After
// an error nothing more is committed than before.
func (r *Region) Commit(off, n int) error { return r.commitFunc(off, n, nil) }

// commitFunc is Commit for callers that place pages themselves. It calls
// populate, concurrently, with each accessible piece that is to be made
// resident. If that fails with [ErrNoMemory] on explicit huge pages, the piece
// is mapped anew in the next smaller size and offered again.
func (r *Region) commitFunc(off, n int, populate func(piece []byte, pages Pages) error) error {
	if populate == nil {
		populate = func(b []byte, pages Pages) error {
			if err := sys.Populate(b, pages.explicit()); err != nil {
				return fmt.Errorf("%w: %v pages: %w", ErrNoMemory, pages, err)
			}
			return nil
		}
	}
	return r.change("commit", off, n, func() error {
		page := sys.PageSize()
		want := span{units.RoundDown(off, page), units.RoundUp(off+n, page)}
		if want.hi > r.open {
			if err := sys.Open(r.mem[r.open:want.hi]); err != nil {
				return fmt.Errorf("%w: %w (see vm.overcommit_memory and vm.max_map_count)", ErrNoMemory, err)
			}
			r.open = want.hi
		}
		gaps := r.committed.gaps(want)
		var pieces []piece
		for _, gap := range gaps {
			pieces = append(pieces, r.cut(gap)...)
		}
		err := parallel.For(len(pieces), func(i int) error { return r.commit(pieces[i], populate) })
		for _, gap := range gaps {
			for _, p := range r.cut(gap) { // Again, since page sizes may have changed.
				if err == nil {
					r.committed.add(p.outward())
				} else {
					_ = r.discard(p.outward()) // The first error is the one that matters.
				}
			}
		}
		return err
	})
}

// change checks a range and runs f under the region's lock, unless the range is empty.
func (r *Region) change(verb string, off, n int, f func() error) (err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case r.closed:
		err = ErrClosed
	case off < 0 || n < 0 || n > r.size-off:
		err = fmt.Errorf("%w: offset %d and length %d do not lie in a region of %d bytes", ErrInvalid, off, n, r.size)
	case n > 0:
		err = f()
	}
	if err != nil {
		return fmt.Errorf("mmap: %s %s: %w", verb, units.Bytes(n), err)
	}
	return nil
}

// cut divides s at multiples of the piece size and where the page size changes.
func (r *Region) cut(s span) []piece {
	r.demotedMu.Lock()
	defer r.demotedMu.Unlock()
	pagesAt := func(off int) Pages {
		if p, ok := r.demoted[off/demotionGrain]; ok {
			return p
		}
		return r.opt.Pages
	}
	var pieces []piece
	for lo := s.lo; lo < s.hi; {
		pages := pagesAt(lo)
		hi := min(units.RoundUp(lo+1, max(pieceSize, pages.Size())), s.hi)
		for at := units.RoundUp(lo+1, demotionGrain); r.demoted != nil && at < hi; at += demotionGrain {
			if pagesAt(at) != pages {
				hi = at
			}
		}
		pieces, lo = append(pieces, piece{span{lo, hi}, pages}), hi
	}
	return pieces
}

// outward returns the whole pages that hold p.
func (p piece) outward() span {
	return span{units.RoundDown(p.lo, p.pages.grain()), units.RoundUp(p.hi, p.pages.grain())}
}

func (r *Region) commit(p piece, populate func([]byte, Pages) error) error {
	s := p.outward()
	b := r.mem[s.lo:s.hi]
	err := populate(b, p.pages)
	if errors.Is(err, ErrNoMemory) && p.pages.explicit() {
		if r.opt.RequirePages {
			return fmt.Errorf("%w (add %v pages to the node's nr_hugepages, or allow smaller ones)", err, p.pages)
		}
		if err := r.demote(s, p.pages.smaller()); err != nil {
			return err
		}
		for _, part := range r.cut(p.span) {
			if err := r.commit(part, populate); err != nil {
				return err
			}
		}
		return nil
	}
	if err == nil && r.opt.Lock {
		if err := sys.Lock(b); err != nil {
			return lockError(err)
		}
	}
	return err
}

func lockError(cause error) error {
	if limit := sys.LockLimit(); limit >= 0 {
		return fmt.Errorf("%w: lock: %w (RLIMIT_MEMLOCK is %s; raise it with ulimit -l)", ErrNoMemory, cause, units.Bytes(limit))
	}
	return fmt.Errorf("%w: lock: %w", ErrNoMemory, cause)
}

// demote maps s, which holds nothing, anew with the given pages or smaller ones.
func (r *Region) demote(s span, pages Pages) error {
	b := r.mem[s.lo:s.hi]
	if !pages.explicit() || sys.Remap(b, pages.Size()) != nil {
		if err := sys.Remap(b, 0); err != nil {
			return fmt.Errorf("%w: %w (see vm.max_map_count)", ErrNoMemory, err)
		}
		pages = Transparent
		_ = sys.AdviseHuge(b, true) // Only advice.
	}
	r.demotedMu.Lock()
	defer r.demotedMu.Unlock()
	if r.demoted == nil {
		r.demoted = map[int]Pages{}
	}
	for off := s.lo; off < s.hi; off += demotionGrain {
		r.demoted[off/demotionGrain] = pages
	}
	return nil
}

// Release gives back the pages that lie wholly within n bytes from off. Keep to
// multiples of the page size: the kernel may refill part of a huge page.
func (r *Region) Release(off, n int) error {
	return r.change("release", off, n, func() error {
		want := span{off, off + n}
		if want.hi == r.size {
			want.hi = len(r.mem)
		}
		i, j := r.committed.touching(want)
		var pieces []piece
		for _, s := range r.committed[i:j] {
			pieces = append(pieces, r.cut(span{max(s.lo, want.lo), min(s.hi, want.hi)})...)
		}
		for _, p := range pieces {
			s := span{units.RoundUp(p.lo, p.pages.grain()), units.RoundDown(p.hi, p.pages.grain())}
			if s.lo < s.hi {
				if err := r.discard(s); err != nil {
					return err
				}
				r.committed.remove(s)
			}
		}
		return nil
	})
}

func (r *Region) discard(s span) error {
	if r.opt.Lock {
		_ = sys.Unlock(r.mem[s.lo:s.hi]) // If it is still locked, Discard says so.
	}
	return sys.Discard(r.mem[s.lo:s.hi])
}
