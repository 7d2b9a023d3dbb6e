// Package tlsf hands out ranges of offsets by two-level segregated fit.
//
// Free blocks sit in lists by size: one level for the power of two, and 32
// lists within each. Two bitmaps find the first list that has something, so
// every operation takes constant time. The bookkeeping is one slice without
// pointers, which the garbage collector does not scan.
package tlsf

import (
	"iter"
	"math"
	"math/bits"
)

const (
	listBits = 5
	lists    = 1 << listBits

	// candidates is how many blocks of a list are compared. Taking the first
	// costs a few percent more memory on inference traces; taking the best of
	// all saves less than one.
	candidates = 8
)

// A Block names a range. The zero Block is none.
type Block int32

type node struct {
	off, size  int64
	prev, next Block // neighbours in the region
	up, down   Block // neighbours in the free list
	region     int32
	list       int16 // which free list holds it, or inUse
}

const inUse = -1

// An Allocator manages any number of regions. The zero value has none.
type Allocator struct {
	nodes  []node // nodes[0] takes the writes meant for a missing neighbour
	spare  Block  // unused nodes, linked through next
	levels uint64
	filled [64]uint32
	heads  [64 * lists]Block
}

func listOf(size int64) int {
	shift := max(bits.Len64(uint64(size))-listBits-1, 0)
	return shift<<listBits + int(size>>shift)
}

// Add makes size bytes from off available as a region that the caller numbers.
// The block it returns stays the region's first, whatever is split or merged.
func (a *Allocator) Add(region int32, off, size int64) Block {
	if a.nodes == nil {
		a.nodes = []node{{list: inUse}}
	}
	b := a.newNode()
	a.nodes[b] = node{off: off, size: size, region: region}
	a.push(b)
	return b
}

// Remove takes away the wholly free region whose first block is b.
func (a *Allocator) Remove(b Block) {
	a.unlink(b)
	a.dropNode(b)
}

// Alloc returns a block of size bytes at a multiple of align, a power of two,
// or none. size must be positive.
func (a *Allocator) Alloc(size, align int64) Block {
	for list := a.nextList(listOf(size)); list >= 0; list = a.nextList(list + 1) {
		best, bestSize, bestOff := Block(0), int64(math.MaxInt64), int64(0)
		for b, i := a.heads[list], 0; b != 0 && i < candidates; i++ {
			n := &a.nodes[b]
			// Signs stand for conditions, since branches here go wrong half the time.
			short := n.size - (-n.off & (align - 1)) - size
			better := n.size - bestSize + (n.off-bestOff)>>63 // smaller, or as small and lower
			if better&^short < 0 {
				best, bestSize, bestOff = b, n.size, n.off
			}
			b = n.down
		}
		if best != 0 {
			return a.Take(best, (bestOff+align-1)&^(align-1), size)
		}
	}
	return 0
}

// FreeBlocks yields the free blocks that may hold size bytes, smaller ones first.
func (a *Allocator) FreeBlocks(size int64) iter.Seq[Block] {
	return func(yield func(Block) bool) {
		for list := a.nextList(listOf(size)); list >= 0; list = a.nextList(list + 1) {
			for b := a.heads[list]; b != 0; b = a.nodes[b].down {
				if !yield(b) {
					return
				}
			}
		}
	}
}

// Take allocates size bytes from off, which must all lie in the free block b.
func (a *Allocator) Take(b Block, off, size int64) Block {
	a.unlink(b)
	if pad := off - a.nodes[b].off; pad > 0 {
		rest := a.split(b, pad)
		a.push(b)
		b = rest
	}
	if a.nodes[b].size > size {
		a.push(a.split(b, size))
	}
	return b
}

// Free returns b, and gives the free block that it became part of.
func (a *Allocator) Free(b Block) Block {
	if next := a.nodes[b].next; a.nodes[next].list != inUse {
		a.unlink(next)
		a.absorb(b, next)
	}
	if prev := a.nodes[b].prev; a.nodes[prev].list != inUse {
		a.unlink(prev)
		a.absorb(prev, b)
		b = prev
	}
	a.push(b)
	return b
}

// Range returns where b lies.
func (a *Allocator) Range(b Block) (region int32, off, size int64) {
	n := &a.nodes[b]
	return n.region, n.off, n.size
}

// IsFree reports whether b is free.
func (a *Allocator) IsFree(b Block) bool { return a.nodes[b].list != inUse }

// Blocks yields a region's blocks in order, given its first.
func (a *Allocator) Blocks(first Block) iter.Seq[Block] {
	return func(yield func(Block) bool) {
		for b := first; b != 0 && yield(b); b = a.nodes[b].next {
		}
	}
}

// nextList returns the first list from the given one that is not empty, or -1.
func (a *Allocator) nextList(list int) int {
	level := list >> listBits
	if m := a.filled[level] >> (list & (lists - 1)); m != 0 {
		return list + bits.TrailingZeros32(m)
	}
	m := a.levels >> (level + 1)
	if m == 0 {
		return -1
	}
	level += 1 + bits.TrailingZeros64(m)
	return level<<listBits + bits.TrailingZeros32(a.filled[level])
}

func (a *Allocator) push(b Block) {
	n := &a.nodes[b]
	list := listOf(n.size)
	n.list, n.up, n.down = int16(list), 0, a.heads[list]
	a.nodes[n.down].up, a.heads[list] = b, b
	a.filled[list>>listBits] |= 1 << (list & (lists - 1))
	a.levels |= 1 << (list >> listBits)
}

func (a *Allocator) unlink(b Block) {
	n := &a.nodes[b]
	list := int(n.list)
	n.list = inUse
	a.nodes[n.down].up = n.up
	if n.up != 0 {
		a.nodes[n.up].down = n.down
		return
	}
	if a.heads[list] = n.down; n.down == 0 {
		level := list >> listBits
		if a.filled[level] &^= 1 << (list & (lists - 1)); a.filled[level] == 0 {
			a.levels &^= 1 << level
		}
	}
}

// split cuts b after size bytes and returns the second part, in no list.
func (a *Allocator) split(b Block, size int64) Block {
	rest := a.newNode()
	n := &a.nodes[b]
	a.nodes[rest] = node{off: n.off + size, size: n.size - size, prev: b, next: n.next, region: n.region, list: inUse}
	a.nodes[n.next].prev = rest
	n.size, n.next = size, rest
	return rest
}

// absorb extends b over the block after it.
func (a *Allocator) absorb(b, next Block) {
	n, m := &a.nodes[b], &a.nodes[next]
	n.size, n.next = n.size+m.size, m.next
	a.nodes[m.next].prev = b
	a.dropNode(next)
}

func (a *Allocator) newNode() Block {
	if b := a.spare; b != 0 {
		a.spare = a.nodes[b].next
		return b
	}
	a.nodes = append(a.nodes, node{})
	return Block(len(a.nodes) - 1)
}

func (a *Allocator) dropNode(b Block) { a.nodes[b].next, a.spare = a.spare, b }
