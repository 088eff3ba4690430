// Package compression is the compressor and decompressor filters, with gzip, brotli and zstd.
package compression

import (
	"bytes"
	"cmp"
	"io"
	"sync"

	"github.com/andybalholm/brotli"
	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	brotliv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/brotli/compressor/v3"
	gzipv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/gzip/compressor/v3"
	zstdv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/compression/zstd/compressor/v3"
	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/support"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

const tuning = "it only trades speed and memory against size"

func encoderTables() []support.Table {
	return []support.Table{
		support.Honour(&gzipv3.Gzip{}, "compression_level", "window_bits").Harmless(tuning, "memory_level", "compression_strategy", "chunk_size"),
		support.Honour(&brotliv3.Brotli{}, "quality", "window_bits").
			Harmless(tuning, "encoder_mode", "input_block_bits", "chunk_size", "disable_literal_context_modeling"),
		support.Honour(&zstdv3.Zstd{}, "compression_level", "enable_checksum", "dictionary").Harmless(tuning, "strategy", "chunk_size"),
	}
}

type encoder interface {
	io.WriteCloser
	Flush() error
	Reset(io.Writer)
}

// library makes one content coding.
type library struct {
	coding, statName string
	// encoders are large, and none is made before a body needs it.
	encoders sync.Pool
}

func newLibrary(contentCoding, statName string, build func() encoder) *library {
	return &library{coding: contentCoding, statName: statName, encoders: sync.Pool{New: func() any { return build() }}}
}

func compileLibrary(s compile.Scope, cfg *corev3.TypedExtensionConfig) *library {
	s = s.Field("typed_config")
	unpacked, _ := cfg.GetTypedConfig().UnmarshalNew()
	switch cfg := unpacked.(type) {
	case *gzipv3.Gzip:
		return gzipLibrary(cfg)
	case *brotliv3.Brotli:
		options := brotli.WriterOptions{Quality: int(compile.Uint32(cfg.GetQuality(), 3)), LGWin: int(compile.Uint32(cfg.GetWindowBits(), 18))}
		return newLibrary("br", "brotli", func() encoder { return brotli.NewWriterOptions(nil, options) })
	case *zstdv3.Zstd:
		return zstdLibrary(s, cfg)
	}
	s.Failf("use the compressor of gzip, brotli or zstd", "type %s is not a compressor library", compile.TypeName(cfg.GetTypedConfig()))
	return &library{}
}

func gzipLibrary(cfg *gzipv3.Gzip) *library {
	const fullWindowBits = 15
	return newLibrary("gzip", "gzip", func() encoder {
		// The proto's rules keep both numbers in range. A reader may depend on a small window, and never on a level.
		if bits := compile.Uint32(cfg.GetWindowBits(), fullWindowBits); bits < fullWindowBits {
			w, _ := gzip.NewWriterWindow(nil, 1<<bits)
			return w
		}
		w, _ := gzip.NewWriterLevel(nil, cmp.Or(int(cfg.GetCompressionLevel()), gzip.DefaultCompression))
		return w
	})
}

func zstdLibrary(s compile.Scope, cfg *zstdv3.Zstd) *library {
	const window = 1 << 20
	options := []zstd.EOption{
		zstd.WithEncoderConcurrency(1), zstd.WithLowerEncoderMem(true), zstd.WithWindowSize(window), zstd.WithZeroFrames(true),
		zstd.WithEncoderLevel(zstd.EncoderLevelFromZstd(int(compile.Uint32(cfg.GetCompressionLevel(), 3)))),
		zstd.WithEncoderCRC(cfg.GetEnableChecksum()),
	}
	if cfg.GetDictionary() != nil {
		options = append(options, zstd.WithEncoderDict(readDictionary(s.Field("dictionary"), cfg.GetDictionary())))
	}
	return newLibrary("zstd", "zstd", func() encoder {
		w, _ := zstd.NewWriter(nil, options...) // Only the dictionary could be wrong, and it was checked.
		return w
	})
}

func readDictionary(s compile.Scope, source *corev3.DataSource) []byte {
	data, ok := compile.DataSource(s, source)
	if _, err := zstd.InspectDictionary(data); ok && err != nil {
		s.Fail("it is not a zstd dictionary", "make one with `zstd --train`")
	}
	return data
}

// byteCounters measure the bodies that one direction of a filter changed.
type byteCounters struct{ plain, coded *stats.Counter }

func newByteCounters(scope stats.Scope) byteCounters {
	return byteCounters{scope.Counter("total_uncompressed_bytes"), scope.Counter("total_compressed_bytes")}
}

// compress passes on whatever it has whenever the source pauses, so that a stream stays one.
func (l *library) compress(body message.Body, count byteCounters) message.Body {
	var w encoder
	var out bytes.Buffer
	return bodyedit.Transform(body, func(dst, chunk []byte, last bool) ([]byte, error) {
		if w == nil {
			w = l.encoders.Get().(encoder)
			w.Reset(&out)
		}
		out.Reset()
		_, err := w.Write(chunk)
		switch {
		case err != nil:
		case last:
			err = w.Close()
			l.encoders.Put(w)
		case !body.Ready():
			err = w.Flush()
		}
		count.plain.Add(uint64(len(chunk)))
		count.coded.Add(uint64(out.Len()))
		return append(dst, out.Bytes()...), err
	})
}
