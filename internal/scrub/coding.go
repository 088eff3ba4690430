package scrub

import (
	"errors"
	"strings"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/coding"
	"github.com/sendling/sendling/internal/message"
)

var (
	errUnknownCoding = errors.New("its Content-Encoding is not one of gzip, deflate, br and zstd")
	errStackedCoding = errors.New("it has more than one Content-Encoding")
	errCodedRange    = errors.New("it is a range of a compressed body")
)

// limitCodings leaves in Accept-Encoding only what can be decoded, which a range cannot.
func limitCodings(h *message.Header) {
	if !h.Has("accept-encoding") {
		return
	}
	if h.Has("range") {
		h.Set("accept-encoding", "identity")
		return
	}
	kept, lines := make([]string, 0, 8), 0
	for offer := range h.Tokens("accept-encoding") {
		if name, _, _ := strings.Cut(offer, ";"); coding.DecoderFor(strings.TrimSpace(name)) != nil {
			kept = append(kept, offer)
		}
	}
	if len(kept) == 0 {
		kept = append(kept, "identity")
	}
	for range h.Values("accept-encoding") {
		lines++
	}
	if lines > 1 || !isJoined(h.Get("accept-encoding"), kept) {
		h.Set("accept-encoding", strings.Join(kept, ", "))
	}
}

// isJoined reports whether list is members with a comma and a space between them.
func isJoined(list string, members []string) bool {
	for _, member := range members {
		var first string
		if first, list, _ = strings.Cut(list, ", "); first != member {
			return false
		}
	}
	return list == ""
}

// decode takes any content coding off resp, so a second call finds nothing to do.
func decode(req *message.Request, resp *message.Response, observer Observer) error {
	open, err := codingOf(resp)
	bodiless := resp.Body == nil || resp.ContentLength == 0 || req.Method == "HEAD" || resp.Status == 204 || resp.Status == 304
	switch {
	case err != nil && !bodiless:
		return err
	case open == nil:
		return nil
	case !bodiless:
		decoded := coding.Decode(resp.Body, open, func() error {
			observer.Unreadable(coding.ErrUndecodable)
			return cutShort(coding.ErrUndecodable)
		})
		resp.Body = bodyedit.EditTrailer(decoded, func(trailer *message.Header) { trailer.DelFunc(describesCodedBytes) })
	}
	// The headers of HEAD and 304 describe what a GET would be given.
	if resp.ContentLength != 0 {
		resp.ContentLength = message.UnknownLength
	}
	// The ETag stays strong, or If-Match could never hold. No range of the coded bytes gets through to be matched by it.
	resp.Header.DelFunc(describesCodedBytes)
	return nil
}

// codingOf returns nil if the body has no coding, or with an error.
func codingOf(resp *message.Response) (open coding.Decoder, err error) {
	for name := range resp.Header.Tokens("content-encoding") {
		switch {
		case changesNothing(name):
		case open != nil:
			return nil, errStackedCoding
		case resp.Status == 206:
			return nil, errCodedRange
		default:
			if open = coding.DecoderFor(name); open == nil {
				return nil, errUnknownCoding
			}
		}
	}
	return open, nil
}

// changesNothing also knows the labels that careless servers put on plain bodies, and clients ignore.
func changesNothing(name string) bool {
	switch strings.ToLower(name) {
	case "identity", "none", "utf-8":
		return true
	}
	return false
}

func describesCodedBytes(f message.Field) bool {
	switch f.Name {
	case "content-encoding", "content-length", "accept-ranges", "content-md5", "digest", "content-digest", "repr-digest", "x-goog-hash", "x-amz-crc32":
		return true
	}
	return strings.HasPrefix(f.Name, "x-amz-checksum-")
}
