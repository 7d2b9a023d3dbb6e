package sys

import (
	"errors"
	"math/bits"
	"os"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

const anonymous = unix.MAP_PRIVATE | unix.MAP_ANON | unix.MAP_NORESERVE

// prepare faults one page of a new reservation while it is still one mapping.
// That gives it an anon_vma, which the parts that mbind and mprotect split off
// then inherit. Parts that each got their own on first touch could never merge
// again, and would use up vm.max_map_count.
func prepare(b []byte) error {
	_ = Unlock(b) // After mlockall(MCL_FUTURE), opening would commit all of it.
	if Open(b) != nil {
		return nil //nolint:nilerr // Strict overcommit refuses, and the reservation works without.
	}
	_ = AdviseHuge(b, false) // Where it is refused there are no huge pages to fault.
	b[0] = 0
	return errors.Join(Discard(b[:PageSize()]), Protect(b, true))
}

// HugeSize returns the size of a transparent huge page, or the size it would have.
var HugeSize = sync.OnceValue(func() int {
	text, _ := os.ReadFile("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size")
	// With 64 KiB pages it is 512 MiB, too coarse a unit to commit in.
	if n, err := strconv.Atoi(strings.TrimSpace(string(text))); err == nil && n >= PageSize() && n <= 32<<20 {
		return n
	}
	return 2 << 20
})

// Transparent reports whether advised memory can get transparent huge pages.
func Transparent() bool {
	text, err := os.ReadFile("/sys/kernel/mm/transparent_hugepage/enabled")
	off, _ := unix.PrctlRetInt(unix.PR_GET_THP_DISABLE, 0, 0, 0, 0)
	return err == nil && !strings.Contains(string(text), "[never]") && off != 1
}

// AdviseHuge asks for transparent huge pages, or forbids them.
func AdviseHuge(b []byte, huge bool) error {
	if huge {
		return unix.Madvise(b, unix.MADV_HUGEPAGE)
	}
	return unix.Madvise(b, unix.MADV_NOHUGEPAGE)
}

// SetApart makes whole pages a mapping of their own, or lets them merge with their
// neighbours again. The advice that does it only affects reading ahead from swap.
func SetApart(b []byte, apart bool) error {
	if apart {
		return unix.Madvise(b, unix.MADV_RANDOM)
	}
	return unix.Madvise(b, unix.MADV_NORMAL)
}

// Remap replaces b with open memory from the explicit pool of hugePage-sized
// pages, or with ordinary memory if hugePage is 0. b is aligned to that size.
// A pool's pages must be populated before use: a plain touch may raise SIGBUS.
func Remap(b []byte, hugePage int) error {
	if hugePage == 0 {
		return replace(b, 0)
	}
	return replace(b, unix.MAP_HUGETLB|bits.TrailingZeros(uint(hugePage))<<unix.MAP_HUGE_SHIFT)
}

// Populate commits open memory. explicit says that b comes from a huge-page pool.
func Populate(b []byte, explicit bool) error {
	_, err := retry(func() (int, error) { return 0, unix.Madvise(b, unix.MADV_POPULATE_WRITE) })
	missing := errors.Is(err, unix.EINVAL) // Before Linux 5.14.
	switch {
	case explicit && (missing || err == nil):
		// Emulators say yes to the call and do nothing, and a short pool would then
		// be a SIGBUS later. One touch for each huge page is cheap.
		if faults(func() { touch(b, 2<<20) }) {
			return unix.EFAULT
		}
	case missing:
		touch(b, PageSize())
	default:
		return err
	}
	return nil
}

// Discard turns committed, unlocked memory back into open memory. It keeps the
// range's policy.
func Discard(b []byte) error { return unix.Madvise(b, unix.MADV_DONTNEED) }

// PopulateFile faults in part of a mapping from MapFile.
func PopulateFile(b []byte) error {
	if unix.Madvise(b, unix.MADV_POPULATE_READ) == nil {
		b = b[len(b)-1:] // In case an emulator only said so: truncation takes the end first.
	}
	return readPages(b)
}

// DropCache asks the kernel to forget its clean cached copy of a range of f.
func DropCache(f *os.File, off, n int64) error {
	return withFD(f, func(fd uintptr) error { return unix.Fadvise(int(fd), off, n, unix.FADV_DONTNEED) })
}

// LockLimit returns RLIMIT_MEMLOCK, or -1 if there is no limit.
func LockLimit() int64 {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return -1
	}
	return max(int64(limit.Cur), -1)
}
