package mmap

import (
	"strconv"

	"github.com/nearmem/nearmem/internal/sys"
	"github.com/nearmem/nearmem/internal/units"
)

// Pages is a choice of page size. Each falls back to the next in the order
// Huge1G, Huge2M, Transparent, Base.
type Pages int

// The page sizes. The explicit ones come from pools that an administrator fills.
const (
	Transparent Pages = iota // huge pages where the kernel has them at hand
	Base
	Huge2M
	Huge1G
)

// Size returns the bytes in one page.
func (p Pages) Size() int {
	switch p {
	case Transparent:
		return sys.HugeSize()
	case Huge2M:
		return 2 * units.MiB
	case Huge1G:
		return units.GiB
	}
	return sys.PageSize()
}

// String returns "transparent", "base", "2M" or "1G".
func (p Pages) String() string {
	if p < Transparent || p > Huge1G {
		return "Pages(" + strconv.Itoa(int(p)) + ")"
	}
	return [...]string{"transparent", "base", "2M", "1G"}[p]
}

// MarshalText encodes p as [Pages.String] does.
func (p Pages) MarshalText() ([]byte, error) { return []byte(p.String()), nil }

func (p Pages) explicit() bool { return p == Huge2M || p == Huge1G }

// grain is the least that can be committed or released.
func (p Pages) grain() int {
	if p.explicit() {
		return p.Size()
	}
	return sys.PageSize()
}

func (p Pages) smaller() Pages {
	switch p {
	case Huge1G:
		return Huge2M
	case Huge2M:
		return Transparent
	}
	return Base
}
