package sys

import (
	"errors"
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ErrMisplaced is Bind's answer when Strict finds a page on another node.
var ErrMisplaced error = unix.EIO

// ErrNodeGone is Bind's answer when the cpuset allows none of the nodes.
var ErrNodeGone error = unix.EINVAL

// policyError makes a call that a seccomp filter denies match
// errors.ErrUnsupported, as ENOSYS already does.
func policyError(call string, errno syscall.Errno) error {
	switch errno {
	case 0:
		return nil
	case unix.EPERM, unix.EACCES:
		return fmt.Errorf("%s: %w: %w", call, errors.ErrUnsupported, errno)
	}
	return fmt.Errorf("%s: %w", call, errno)
}

// maxNode is the length to pass with a mask. The kernel reads one bit fewer.
func maxNode(mask []uint64) uintptr { return uintptr(64*len(mask) + 1) }

// Bind sets the policy of b. Nodes without memory or outside the cpuset are
// dropped silently, so callers validate them first.
func Bind(b []byte, mode Mode, flags BindFlags, nodes ...int) error {
	mask := bitmask(nodes)
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, Addr(b), uintptr(len(b)), uintptr(mode),
		uintptr(unsafe.Pointer(&mask[0])), maxNode(mask), uintptr(flags))
	return policyError("mbind", errno)
}

// SetPolicy sets the policy of the calling thread, which must be locked.
func SetPolicy(mode Mode, nodes ...int) error {
	mask := bitmask(nodes)
	_, _, errno := unix.Syscall(unix.SYS_SET_MEMPOLICY, uintptr(mode), uintptr(unsafe.Pointer(&mask[0])), maxNode(mask))
	return policyError("set_mempolicy", errno)
}

// PageNodes stores in nodes[i] the node of the i'th page from addr, or a
// negative number if the kernel does not say. Any address may be asked about.
func PageNodes(addr uintptr, nodes []int32) error {
	pages := make([]uintptr, len(nodes))
	for i := range pages {
		pages[i] = addr + uintptr(i*PageSize())
	}
	_, _, errno := unix.Syscall6(unix.SYS_MOVE_PAGES, 0, uintptr(len(pages)),
		uintptr(unsafe.Pointer(&pages[0])), 0, uintptr(unsafe.Pointer(&nodes[0])), 0)
	return policyError("move_pages", errno)
}

// PageNodesCall names what PageNodes asks.
const PageNodesCall = "move_pages"

// CurrentNode returns the node of the CPU that the caller is running on.
func CurrentNode() int {
	var cpu, node uint32
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), uintptr(unsafe.Pointer(&node)), 0)
	return int(node) // Node 0 if the call is denied.
}
