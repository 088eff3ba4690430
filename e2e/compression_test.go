package e2e

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"

	"github.com/andybalholm/brotli"
	"github.com/klauspost/compress/zstd"
)

var compressibleText = func() string {
	var text strings.Builder
	for i := range 20000 {
		fmt.Fprintln(&text, "line", i)
	}
	return text.String()
}()

func compressionLibrary(side, name string, fields ...string) string {
	return side + "_library: " + extension("lib", "compression."+name+"."+side+".v3."+strings.ToUpper(name[:1])+name[1:], fields...)
}

func compressorFilter(name, libraryFields string, fields ...string) string {
	return extension(name, "filters.http.compressor.v3.Compressor", compressionLibrary("compressor", name, libraryFields), joinNonEmpty(fields))
}

func uncompressed(t *testing.T, contentCoding string, coded io.Reader) io.Reader {
	switch contentCoding {
	case "gzip":
		return must(gzip.NewReader(coded))(t)
	case "br":
		return brotli.NewReader(coded)
	case "zstd":
		return must(zstd.NewReader(coded, zstd.WithDecoderConcurrency(1)))(t)
	}
	return coded
}

func gzipped(text string) string {
	var coded strings.Builder
	w := gzip.NewWriter(&coded)
	_, _ = io.WriteString(w, text)
	_ = w.Close()
	return coded.String()
}

func TestCompressorNegotiates(t *testing.T) {
	t.Parallel()
	const perRoute = "filters.http.compressor.v3.CompressorPerRoute"
	up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("content-type", "text/plain; charset=utf-8")
		query := r.URL.Query()
		for name := range query {
			w.Header().Set(name, query.Get(name))
		}
		text := compressibleText
		if query.Has("short") {
			text = text[:50]
		}
		w.Header().Set("content-length", strconv.Itoa(len(text)))
		if status, err := strconv.Atoi(query.Get("status")); err == nil {
			w.WriteHeader(status)
		}
		_, _ = io.WriteString(w, text)
	})
	p := startProxy(t, gateway(listener{
		filters: []string{
			compressorFilter("zstd", "compression_level: 7, enable_checksum: true", "content_type: [text/plain], disable_on_etag_header: true",
				"runtime_enabled: {runtime_key: zstd, default_value: true}"),
			compressorFilter("brotli", "quality: 5, window_bits: 16", "choose_first: true",
				"response_direction_config: {weaken_etag_on_compress: true, common_config: {content_type_matcher: [{prefix: text/}]}}"),
			compressorFilter("gzip", "window_bits: 10", "response_direction_config: "+mapping("status_header_enabled: true",
				"remove_accept_encoding_header: true, uncompressible_response_codes: [404], common_config: {min_content_length: 100}")),
		},
		routes: []string{
			routeWith("/off", "gzip", typed(perRoute, "disabled: true")),
			routeWith("/other", "gzip", typed(perRoute, "overrides: "+mapping(compressionLibrary("compressor", "gzip", "compression_level: BEST_COMPRESSION"),
				"response_direction_config: {remove_accept_encoding_header: false}"))),
			otherRoutes,
		},
	}, up.cluster(h1)))
	c := p.client(h1)
	fetch := func(path, accepted, want string) reply {
		t.Helper()
		got := c.get(path, "accept-encoding", accepted)
		wantEqual(t, "coding of "+path+" for "+accepted, got.header.Get("content-encoding"), want)
		if text := string(must(io.ReadAll(uncompressed(t, want, strings.NewReader(got.body))))(t)); text != compressibleText && text != compressibleText[:50] {
			t.Errorf("%s for %s has another body", path, accepted)
		}
		return got
	}
	for accepted, want := range map[string]string{
		"gzip": "gzip", "ZSTD, gzip": "zstd", "gzip, br": "br", "br;q=0.5, gzip": "gzip", "*": "zstd", "*, zstd;q=0": "br",
		"identity, gzip;q=0.1": "", "deflate": "", "gzip;q=x": "",
	} {
		wantHeaders(t, fetch("/?vary=origin", accepted, want).header, "vary", "origin, Accept-Encoding")
	}
	wantHeaders(t, up.last(t).Header, "accept-encoding", "")
	fetch("/?content-type=application/json", "zstd, br, gzip;q=0.1", "gzip")
	fetch("/?cache-control=no-transform", "gzip", "")
	fetch("/?status=206", "br", "")
	fetch(`/?etag="1"`, "zstd", "")
	wantHeaders(t, fetch(`/?etag="1"`, "br", "br").header, "etag", `W/"1"`)
	wantHeaders(t, fetch(`/?etag="1"`, "gzip", "gzip").header, "etag", "",
		"x-envoy-compression-status", fmt.Sprint("gzip;Compressed;OriginalLength=", len(compressibleText)))
	for path, why := range map[string]string{"/?short": "ContentLengthTooSmall", "/?status=404": "StatusCodeNotAllowed", "/?content-type=image/png": "ContentTypeNotAllowed"} {
		wantHeaders(t, fetch(path, "gzip", "").header, "x-envoy-compression-status", "gzip;"+why)
	}
	fetch("/off", "gzip", "")
	if fetch("/other", "gzip", "gzip").body == fetch("/", "gzip", "gzip").body {
		t.Error("the route's library made the same bytes as the filter's")
	}
	c.get("/other", "accept-encoding", "gzip")
	wantHeaders(t, up.last(t).Header, "accept-encoding", "gzip")
	p.waitStat("http.in.compressor.lib.zstd.compressed", 2)
	p.modifyRuntime("zstd=false")
	fetch("/", "zstd, gzip", "gzip")
}

func TestCompressionBothWays(t *testing.T) {
	t.Parallel()
	for name, contentCoding := range map[string]string{"gzip": "gzip", "brotli": "br", "zstd": "zstd"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			rest := make(chan struct{})
			up := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
				w.Header().Set("content-type", "text/plain")
				if r.URL.Path == "/stream" {
					_, _ = io.WriteString(w, "first")
					_ = http.NewResponseController(w).Flush()
					select {
					case <-rest:
					case <-r.Context().Done():
					}
				}
				echoBody(w, r)
			})
			decompressor := extension("plain", "filters.http.decompressor.v3.Decompressor", compressionLibrary("decompressor", name))
			compressor := compressorFilter(name, "", "request_direction_config: {}, response_direction_config: {}")
			// The two listeners keep what passes between them compressed.
			between := socketPath(t)
			p := startProxy(t, bootstrap{
				listeners: []listener{
					{filters: []string{decompressor, compressor}, routes: []string{"{match: {prefix: /}, route: {cluster: far}}"}},
					{name: "far", address: between, filters: []string{decompressor, compressorFilter(name, "")}},
					{name: "direct", filters: []string{compressorFilter(name, "")}},
				},
				clusters: []cluster{up.cluster(h2), {name: "far", endpoints: []string{between}, protocol: h2}},
			}.String())
			got := p.client(h2).postText("/", compressibleText, "content-type", "text/plain")
			wantEqual(t, "the body came back whole", got.body == compressibleText, true)
			wantHeaders(t, got.header, "content-encoding", "")
			wantHeaders(t, got.trailer, "x-envoy-decompressor-lib-uncompressed-bytes", strconv.Itoa(len(compressibleText)))
			p.waitStat("http.far.decompressor.lib."+name+".request.total_uncompressed_bytes", len(compressibleText))
			p.waitStat("http.in.decompressor.lib."+name+".response.decompressed", 1)

			c := newClient(t, p.address("direct"), h1, nil)
			resp := must(c.http.Do(c.request("GET", "/stream", nil, "accept-encoding", contentCoding)))(t)
			defer resp.Body.Close()
			first := make([]byte, len("first"))
			must(io.ReadFull(uncompressed(t, contentCoding, resp.Body), first))(t)
			wantEqual(t, "what came before the end", string(first), "first")
			close(rest)
		})
	}
}

func TestDecompressorRefusesDamageAndBombs(t *testing.T) {
	t.Parallel()
	up := startUpstream(t, echoBody)
	c := startProxy(t, gateway(listener{filters: []string{
		extension("plain", "filters.http.decompressor.v3.Decompressor", compressionLibrary("decompressor", "gzip", "max_inflate_ratio: 20"),
			"request_direction_config: {advertise_accept_encoding: false, common_config: {ignore_no_transform_header: true}}"),
		extension("buffer", "filters.http.buffer.v3.Buffer", "max_request_bytes: 10000000"),
	}}, up.cluster(h1))).client(h2)
	c.postText("/", gzipped("text"), "content-encoding", "br, gzip", "cache-control", "no-transform").want(t, 200, "text")
	wantHeaders(t, up.last(t).Header, "content-encoding", "br", "accept-encoding", "")
	for _, body := range []string{"not gzip", gzipped(compressibleText)[:500], gzipped(strings.Repeat("0", 1<<20))} {
		wantEqual(t, "status", c.postText("/", body, "content-encoding", "gzip").status, 400)
	}
	wantEqual(t, "requests that reached the upstream", len(up.seen()), 1)
}

func TestCompressionWithADictionaryAndTheOlderFields(t *testing.T) {
	t.Parallel()
	dictionary := must(zstd.BuildDict(zstd.BuildDictOptions{
		ID: 7, History: []byte(compressibleText[:4000]), Contents: [][]byte{[]byte(compressibleText[2000:20000])}, Offsets: [3]int{1, 4, 8},
	}))(t)
	source, text := fmt.Sprintf("{filename: %q}", writeFile(t, "dictionary", string(dictionary))), compressibleText[:3000]
	up := startUpstream(t, echoBody)
	c := startProxy(t, gateway(listener{filters: []string{
		extension("plain", "filters.http.decompressor.v3.Decompressor", compressionLibrary("decompressor", "zstd", "dictionaries: "+list(source)),
			"response_direction_config: {common_config: {enabled: {runtime_key: plain, default_value: false}}}"),
		compressorFilter("zstd", "dictionary: "+source, "content_length: 1000, remove_accept_encoding_header: true"),
	}}, up.cluster(h1))).client(h1)

	coded := must(zstd.NewWriter(nil, zstd.WithEncoderDict(dictionary)))(t).EncodeAll([]byte(text), nil)
	got := c.postText("/", string(coded), "content-encoding", "zstd", "accept-encoding", "zstd")
	wantHeaders(t, up.last(t).Header, "accept-encoding", "")
	_, err := io.ReadAll(uncompressed(t, "zstd", strings.NewReader(got.body)))
	wantEqual(t, "it needs the dictionary", errors.Is(err, zstd.ErrUnknownDictionary), true)
	decoder := must(zstd.NewReader(strings.NewReader(got.body), zstd.WithDecoderConcurrency(1), zstd.WithDecoderDicts(dictionary)))(t)
	wantEqual(t, "the body came back whole", string(must(io.ReadAll(decoder))(t)) == text, true)
	c.postText("/", text[:999], "accept-encoding", "zstd").want(t, 200, text[:999])
}
