// Package ggufgen writes Llama models with random weights in GGUF, for timing and tests.
package ggufgen

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"strings"

	"github.com/x448/float16"
)

// A Model is the shape to write. Dim and Hidden are multiples of 32, and Vocabulary is at least 259.
type Model struct {
	Architecture                                    string
	Dim, Hidden, Layers, Heads, KVHeads, Vocabulary int

	Type  uint32 // of the matrices: 0 for F32, 1 for F16, and 8 for Q8_0
	Files int    // to split it over
}

// Gigabyte has the shape of TinyLlama, with fewer layers.
var Gigabyte = Model{"llama", 2048, 5632, 20, 32, 4, 32000, 8, 1}

type tensor struct {
	name       string
	rows, cols int
	typ        uint32
}

func (m Model) tensors() []tensor {
	kv := m.Dim / m.Heads * m.KVHeads
	all := []tensor{{"token_embd", m.Vocabulary, m.Dim, m.Type}, {"output_norm", 1, m.Dim, 0}, {"output", m.Vocabulary, m.Dim, m.Type}}
	for l := range m.Layers {
		for _, t := range []tensor{
			{"attn_norm", 1, m.Dim, 0}, {"attn_q", m.Dim, m.Dim, m.Type}, {"attn_k", kv, m.Dim, m.Type}, {"attn_v", kv, m.Dim, m.Type},
			{"attn_output", m.Dim, m.Dim, m.Type}, {"ffn_norm", 1, m.Dim, 0},
			{"ffn_gate", m.Hidden, m.Dim, m.Type}, {"ffn_up", m.Hidden, m.Dim, m.Type}, {"ffn_down", m.Dim, m.Hidden, m.Type},
		} {
			t.name = fmt.Sprintf("blk.%d.%s", l, t.name)
			all = append(all, t)
		}
	}
	return all
}

var le = binary.LittleEndian

// row appends random weights. Those of a tensor are the same in every type, since
// each is a small integer times a power of two.
func (t tensor) row(b []byte, r *rand.ChaCha8) []byte {
	const scale = 1.0 / 2048
	var block [32]byte
	for range t.cols / len(block) {
		if _, _ = r.Read(block[:]); t.typ > 1 { // It does not fail.
			b = append(le.AppendUint16(b, float16.Fromfloat32(scale).Bits()), block[:]...)
			continue
		}
		for _, q := range block {
			switch v := float32(int8(q)) * scale; {
			case t.rows == 1:
				b = le.AppendUint32(b, math.Float32bits(1+v))
			case t.typ == 0:
				b = le.AppendUint32(b, math.Float32bits(v))
			default:
				b = le.AppendUint16(b, float16.Fromfloat32(v).Bits())
			}
		}
	}
	return b
}

func appendString(b []byte, s string) []byte { return append(le.AppendUint64(b, uint64(len(s))), s...) }

// metadata is keys and values, encoded.
type metadata struct {
	count uint64
	bytes []byte
}

func (m *metadata) add(key string, typ uint32, value []byte) {
	m.count, m.bytes = m.count+1, append(le.AppendUint32(appendString(m.bytes, key), typ), value...)
}

func (m Model) describe(meta *metadata) {
	const uint32Type, int32Type, float32Type, stringType, arrayType = 4, 5, 6, 8, 9
	meta.add("general.architecture", stringType, appendString(nil, m.Architecture))
	meta.add("tokenizer.ggml.model", stringType, appendString(nil, "llama"))
	meta.add("llama.attention.layer_norm_rms_epsilon", float32Type, le.AppendUint32(nil, math.Float32bits(1e-5)))
	values := []int{2048, m.Dim, m.Hidden, m.Layers, m.Heads, m.KVHeads, m.Dim / m.Heads}
	for i, key := range strings.Fields(`context_length embedding_length feed_forward_length block_count
		attention.head_count attention.head_count_kv rope.dimension_count`) {
		meta.add("llama."+key, uint32Type, le.AppendUint32(nil, uint32(values[i])))
	}
	array := func(typ uint32) []byte { return le.AppendUint64(le.AppendUint32(nil, typ), uint64(m.Vocabulary)) }
	tokens, kinds := array(stringType), array(int32Type)
	for id := range m.Vocabulary {
		text, kind := fmt.Sprint("▁w", id), uint32(1)
		if id < 3 {
			text, kind = []string{"<unk>", "<s>", "</s>"}[id], []uint32{2, 3, 3}[id]
		} else if id < 259 {
			text, kind = fmt.Sprintf("<0x%02X>", id-3), 6
		}
		tokens, kinds = appendString(tokens, text), le.AppendUint32(kinds, kind)
	}
	meta.add("tokenizer.ggml.tokens", arrayType, tokens)
	meta.add("tokenizer.ggml.token_type", arrayType, kinds)
}

// Write writes the model, and returns the name of its first file. It replaces no file.
func (m Model) Write(path string) (first string, err error) {
	all, r := m.tensors(), rand.NewChaCha8([32]byte{})
	for i := 0; i < m.Files && err == nil; i++ {
		var meta metadata
		name := path
		if m.Files > 1 {
			name = fmt.Sprintf("%s-%05d-of-%05d.gguf", strings.TrimSuffix(path, ".gguf"), i+1, m.Files)
			meta.add("split.no", 2, le.AppendUint16(nil, uint16(i)))
			meta.add("split.count", 2, le.AppendUint16(nil, uint16(m.Files)))
			meta.add("split.tensors.count", 5, le.AppendUint32(nil, uint32(len(all))))
		}
		if i == 0 {
			m.describe(&meta)
			first = name
		}
		err = writeFile(name, meta, all[len(all)*i/m.Files:len(all)*(i+1)/m.Files], r)
	}
	return first, err
}

func writeFile(name string, meta metadata, tensors []tensor, r *rand.ChaCha8) error {
	f, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
	if err != nil {
		return err
	}
	padding := func(n int) []byte { return make([]byte, -n&31) }
	size := func(t tensor) int { return t.rows * len(t.row(nil, rand.NewChaCha8([32]byte{}))) }
	head, offset := slices.Concat(le.AppendUint64(le.AppendUint64([]byte("GGUF\x03\x00\x00\x00"), uint64(len(tensors))), meta.count), meta.bytes), 0
	for _, t := range tensors {
		head = le.AppendUint32(appendString(head, t.name+".weight"), uint32(min(t.rows, 2)))
		if head = le.AppendUint64(head, uint64(t.cols)); t.rows > 1 {
			head = le.AppendUint64(head, uint64(t.rows))
		}
		head = le.AppendUint64(le.AppendUint32(head, t.typ), uint64(offset))
		offset += size(t) + len(padding(size(t)))
	}
	w := bufio.NewWriterSize(f, 4<<20) // Flush reports the first error.
	_, _ = w.Write(append(head, padding(len(head))...))
	for _, t := range tensors {
		var row []byte
		for range t.rows {
			row = t.row(row[:0], r)
			_, _ = w.Write(row)
		}
		_, _ = w.Write(padding(size(t)))
	}
	return errors.Join(w.Flush(), f.Close())
}
