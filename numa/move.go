package numa

import (
	"errors"
	"fmt"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/mmap"
)

// Move commits n bytes from off and puts them under another policy, with their
// contents intact. The range must start on a page and end on one or at the end
// of the region. A transparent huge page moves whole, so ranges with different
// policies should not share one.
//
// If a node is full, Move fails under [On] and counts a spill otherwise, and
// some pages may have moved. It needs mbind: on a machine with several nodes,
// any other mechanism gives [errors.ErrUnsupported].
func (r *Region) Move(off, n int, p Policy) error {
	if err := r.move(off, n, p); err != nil {
		return fmt.Errorf("numa: move %s to %q: %w", units.Bytes(n), p, err)
	}
	return nil
}

func (r *Region) move(off, n int, p Policy) error {
	nodes, err := p.resolve(r.machine)
	if err != nil {
		return err
	}
	pages, grain := r.mem.Pages(), len(r.pages(0, 1))
	switch {
	case off%grain != 0 || n%grain != 0 && off+n != len(r.Bytes()):
		return fmt.Errorf("%w: offset %d and length %d must be multiples of the page size, %d", ErrInvalid, off, n, grain)
	case r.mechanism != Mbind && (r.machine.NUMA() || !r.machine.Live()):
		return fmt.Errorf("%w: moving needs mbind, and the mechanism is %s", errors.ErrUnsupported, r.mechanism)
	}
	if err := r.Commit(off, n); err != nil || n == 0 || r.mechanism == None {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return ErrClosed
	}
	to := target{p, nodes}
	stripe := max(pages.Size(), sys.HugeSize())
	for b := r.pages(off, n); len(b) > 0; {
		piece := b[:min(len(b), stripe-int(sys.Addr(b))%stripe)]
		b = b[len(piece):]
		err := to.stripes(piece, pages.Size(), func(part []byte, node int) error {
			err := migrate(part, pages, node)
			if !errors.Is(err, sys.ErrMisplaced) {
				return err
			}
			if p.kind == on {
				return r.fullError(node)
			}
			at, err := Where(part)
			r.spilled.Add(int64(len(part)) - at.Nodes[node])
			return err
		})
		if err != nil || p.kind != on {
			if err = errors.Join(err, to.rest(piece)); err != nil {
				return err
			}
		}
	}
	return nil
}

// migrate moves committed memory to node and leaves it bound there.
func migrate(b []byte, pages mmap.Pages, node int) error {
	if explicit(pages) {
		return sys.Bind(b, sys.ModeBind, sys.Move|sys.Strict, node)
	}
	// Splitting a huge page drops its zero pages, which must be faulted in and
	// checked again. As base pages they move without loss the second time.
	var err error
	for range 2 {
		if err = sys.Bind(b, sys.ModeBind, sys.Move|sys.Strict, node); err != nil {
			break
		}
		if err = populateNear(b, node); err == nil {
			break
		}
	}
	return err
}
