// Package pprof writes a profile of live memory in pprof's protocol buffer
// format, with its symbols inside.
package pprof

import (
	"compress/gzip"
	"encoding/binary"
	"errors"
	"io"
	"runtime"
)

// A Profile collects samples. The zero value is empty.
type Profile struct {
	body      message
	strings   map[string]uint64
	locations map[runtime.Frame]uint64
}

// A message is encoded fields. The numbers in this file are those of profile.proto.
type message []byte

func (m message) number(field int, v uint64) message {
	return binary.AppendUvarint(append(m, byte(field<<3)), v)
}

func (m message) bytes(field int, b []byte) message {
	return append(binary.AppendUvarint(append(m, byte(field<<3|2)), uint64(len(b))), b...)
}

// text returns a string's index in the table, whose first must be empty.
func (p *Profile) text(s string) uint64 {
	if p.strings == nil {
		p.strings, p.locations, p.body = map[string]uint64{"": 0}, map[runtime.Frame]uint64{}, p.body.bytes(6, nil)
	}
	if _, ok := p.strings[s]; !ok {
		p.strings[s], p.body = uint64(len(p.strings)), p.body.bytes(6, []byte(s))
	}
	return p.strings[s]
}

// location gives each line its own location and function, under one id.
func (p *Profile) location(f runtime.Frame) uint64 {
	name, file := p.text(f.Function), p.text(f.File)
	key := runtime.Frame{Function: f.Function, File: f.File, Line: f.Line}
	if p.locations[key] == 0 {
		id := uint64(len(p.locations) + 1)
		p.locations[key] = id
		p.body = p.body.bytes(5, message{}.number(1, id).number(2, name).number(4, file))
		p.body = p.body.bytes(4, message{}.number(1, id).bytes(4, message{}.number(1, id).number(2, uint64(f.Line))))
	}
	return p.locations[key]
}

// Add counts objects of so many bytes in all, under a stack from runtime.Callers.
// The innermost frames are left out for as long as skip says so.
func (p *Profile) Add(stack []uintptr, objects, bytes int64, skip func(function string) bool) {
	var sample message
	frames := runtime.CallersFrames(stack)
	for more := len(stack) > 0; more; {
		var f runtime.Frame
		if f, more = frames.Next(); sample != nil || !skip(f.Function) {
			sample = sample.number(1, p.location(f))
		}
	}
	p.body = p.body.bytes(2, sample.number(2, uint64(objects)).number(2, uint64(bytes)))
}

// Write ends the profile.
func (p *Profile) Write(w io.Writer) error {
	for _, kind := range [][2]string{{"inuse_objects", "count"}, {"inuse_space", "bytes"}} {
		valueType := message{}.number(1, p.text(kind[0])).number(2, p.text(kind[1]))
		p.body = p.body.bytes(1, valueType)
	}
	zipped := gzip.NewWriter(w)
	_, err := zipped.Write(p.body)
	return errors.Join(err, zipped.Close())
}
