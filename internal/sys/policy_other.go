//go:build !linux

package sys

import "errors"

// ErrMisplaced is Bind's answer when Strict finds a page on another node.
var ErrMisplaced = errors.New("pages are on another node")

// ErrNodeGone is Bind's answer when the cpuset allows none of the nodes.
var ErrNodeGone = errors.New("no such node")

// Bind sets the policy of b, which only Linux can.
func Bind([]byte, Mode, BindFlags, ...int) error { return errors.ErrUnsupported }

// SetPolicy sets the policy of the calling thread, which only Linux can.
func SetPolicy(Mode, ...int) error { return errors.ErrUnsupported }
