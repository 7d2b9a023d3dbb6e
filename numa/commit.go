package numa

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
	"github.com/nearmem/nearmem/mmap"
	"github.com/nearmem/nearmem/topology"
)

// A commit is one call of Region.Commit, whose pieces run concurrently.
type commit struct {
	*Region
	spilled, demoted atomic.Int64

	state sync.Mutex
	full  map[int]bool  // nodes that this call has found full
	asked map[int]int64 // bytes that first touch aimed at each node
	fresh [][]byte      // the pieces that it touched
}

func (c *commit) run(off, n int) error {
	if !explicit(c.mem.Pages()) {
		// Refuse what cannot fit before evicting anyone's cache for it.
		need := int64(n) - c.mem.Committed()
		if err := room.check(c.machine, need); err != nil {
			return fmt.Errorf("commit %s: %w", units.Bytes(n), err)
		}
		if node, _ := c.machine.Node(c.nodes[0]); c.policy.kind == on && c.mechanism != None && node.Memory > 0 && need > node.Memory {
			return fmt.Errorf("commit %s: %w", units.Bytes(n), c.fullError(node.ID))
		}
	}
	if c.mechanism != Mbind && c.mechanism != None {
		return c.touchAndVerify(off, n)
	}
	return commitFunc(c.mem, off, n, c.piece)
}

// piece makes b resident.
func (c *commit) piece(b []byte, pages mmap.Pages) (err error) {
	defer func() {
		if err == nil && pages != c.mem.Pages() {
			c.demoted.Add(int64(len(b)))
		}
		if end := int(sys.Addr(b)-sys.Addr(c.Bytes())) + len(b); err == nil && end >= len(c.Bytes()) {
			c.end.Store(int64(end))
		}
	}()
	if !explicit(pages) { // Explicit huge pages are set aside already.
		if err := room.take(c.machine, int64(len(b))); err != nil {
			return err
		}
		defer room.done(int64(len(b)))
	}
	switch {
	case c.mechanism == None:
		return populate(b, pages)
	case c.mechanism != Mbind:
		return c.touch(b, pages)
	case len(c.nodes) > 1 && pages == mmap.Base:
		return c.interleaveFinely(b)
	}
	settled := c.policy.kind == on
	err = c.stripes(b, pages.Size(), func(part []byte, node int) error { return c.placeNear(part, pages, node) })
	if err != nil || !settled {
		err = cmp.Or(err, c.rest(b))
	}
	return err
}

func populate(b []byte, pages mmap.Pages) error {
	if err := sys.Populate(b, explicit(pages)); err != nil {
		return fmt.Errorf("%w: %v pages: %w", ErrNoMemory, pages, err)
	}
	return nil
}

// stripes calls f with each part of b and the node that is due to get it. The
// turn follows the address, so that it carries on from piece to piece.
func (t target) stripes(b []byte, size int, f func(part []byte, node int) error) error {
	if len(t.nodes) == 1 {
		return f(b, t.nodes[0])
	}
	for len(b) > 0 {
		addr := int(sys.Addr(b))
		n := min(size-addr%size, len(b))
		if err := f(b[:n], t.nodes[addr/size%len(t.nodes)]); err != nil {
			return err
		}
		b = b[n:]
	}
	return nil
}

// rest gives b a policy under which a stray fault cannot kill: unlike a
// binding, it lets the kernel go elsewhere. It moves nothing.
func (t target) rest(b []byte) error {
	mode := sys.ModePreferred
	if len(t.nodes) > 1 {
		mode = sys.ModeInterleave
	}
	err := sys.Bind(b, mode, 0, t.nodes...)
	if errors.Is(err, sys.ErrNodeGone) && t.policy.kind != on {
		return sys.Bind(b, sys.ModeDefault, 0)
	}
	return err
}

// placeNear puts b on node or, unless the policy is strict, on the nearest node with room.
func (c *commit) placeNear(b []byte, pages mmap.Pages, node int) error {
	err := c.placeUnlessFull(b, pages, node)
	// Smaller pages on the right node are better than huge ones elsewhere.
	if !unavailable(err) || c.policy.kind == on || explicit(pages) && !errors.Is(err, sys.ErrNodeGone) {
		return err
	}
	for _, other := range spillOrder(c.machine, node) {
		if err := c.placeUnlessFull(b, pages, other); !unavailable(err) {
			c.spilled.Add(int64(len(b)))
			return err
		}
	}
	return fmt.Errorf("%w: node %d is full, and so is every other node with CPUs", ErrNoMemory, node)
}

// unavailable reports whether a node is full, or has left the cpuset.
func unavailable(err error) bool {
	return errors.Is(err, ErrNoMemory) || errors.Is(err, sys.ErrNodeGone)
}

// spillOrder returns the other nodes that serve some CPU, nearest first.
func spillOrder(m *topology.Machine, from int) []int {
	nodes := slices.Collect(m.LocalNodes(m.CPUs).Minus(topology.SetOf(from)).All())
	slices.SortStableFunc(nodes, func(a, b int) int { return m.Distance(from, a) - m.Distance(from, b) })
	return nodes
}

func (c *commit) placeUnlessFull(b []byte, pages mmap.Pages, node int) error {
	c.state.Lock()
	full := c.full[node]
	c.state.Unlock()
	if !full {
		if err := place(b, pages, node); !errors.Is(err, sys.ErrMisplaced) {
			return err
		}
		if err := sys.Discard(b); err != nil {
			return err
		}
		c.state.Lock()
		if c.full == nil {
			c.full = map[int]bool{}
		}
		c.full[node] = true
		c.state.Unlock()
	}
	return c.fullError(node)
}

func (r *Region) fullError(node int) error {
	n, _ := r.machine.Node(node)
	return fmt.Errorf("%w: node %d (%s) is full; free some of it, or use numa.Prefer to spill", ErrNoMemory, node, units.Bytes(n.Memory))
}

// interleaveFinely deals out base pages. The kernel does that fastest, but passes
// over a node that is full of cache, and only move_pages can tell whether it did.
func (c *commit) interleaveFinely(b []byte) error {
	page := sys.PageSize()
	if err := c.rest(b); err != nil { // A Move may have left it bound.
		return err
	}
	if _, denied := askPages(b[:1]); denied == nil {
		if err := populate(b, mmap.Base); err != nil {
			return err
		}
		at, err := askPages(b)
		share := int64(units.RoundDown(len(b)/len(c.nodes), page))
		if err != nil || !slices.ContainsFunc(c.nodes, func(node int) bool { return at.Nodes[node] < share }) {
			return err
		}
		if err := sys.Discard(b); err != nil {
			return err
		}
	}
	// A binding for each page would exhaust the process's mappings, so each node gets
	// a few wide stripes, and only what is left over goes page by page.
	turns := 4 * len(c.nodes)
	wide := max(units.RoundDown(len(b)/turns, page), page)
	head := min(wide*turns, len(b))
	place := func(part []byte, node int) error { return c.placeNear(part, mmap.Base, node) }
	err := c.stripes(b[:head], wide, place)
	if err == nil {
		err = c.stripes(b[head:], page, place)
	}
	return cmp.Or(err, c.rest(b))
}
