package http1

import (
	"slices"
	"strconv"
	"strings"

	"github.com/sendling/sendling/internal/codec"
	"github.com/sendling/sendling/internal/message"
)

// framing is how a body's end is marked.
type framing uint8

const (
	noBody framing = iota
	byLength
	byChunks
	byClose
)

// head is what a message's start line and fields say about its own hop.
type head struct {
	framing framing
	// length is as declared, or message.UnknownLength.
	length int64
	// persistent is true if the sender lets the connection carry another message.
	persistent bool

	http10           bool
	host             string
	hosts            int
	coding           string
	codings          int
	upgrade          string
	close, keepAlive bool
	upgrading        bool
}

// cutLine splits a block from takeBlock after its first line.
func cutLine(block string) (line, rest string) {
	end := strings.IndexByte(block, '\n')
	return block[:end-1], block[end+1:]
}

// parseField refuses obs-fold and space before the colon too, as neither is a token.
func parseField(line string) (name, value string, err error) {
	colon := 0
	for colon < len(line) && charClasses[line[colon]]&inToken != 0 {
		colon++
	}
	if colon == 0 || colon == len(line) || line[colon] != ':' {
		return "", "", errSyntax
	}
	if !codec.IsFieldValue(line[colon+1:]) {
		return "", "", errCharacters
	}
	return line[:colon], trimBlanks(line[colon+1:]), nil
}

func (h *head) parseVersion(version string) error {
	h.http10 = version == "HTTP/1.0"
	if !h.http10 && version != "HTTP/1.1" {
		return errSyntax
	}
	return nil
}

func (h *head) parseFields(block string, into *message.Header, maxCount int) error {
	h.length = message.UnknownLength
	for count := 0; block != crlf; count++ {
		if count == maxCount {
			return errTooMany
		}
		var line string
		line, block = cutLine(block)
		name, value, err := parseField(line)
		if err != nil {
			return err
		}
		switch name {
		case "host":
			h.host = value
			h.hosts++
			continue
		case "content-length":
			length, err := strconv.ParseUint(value, 10, 63)
			if err != nil || (h.length >= 0 && h.length != int64(length)) {
				return errSyntax
			}
			if h.length >= 0 {
				continue
			}
			h.length = int64(length)
		case "transfer-encoding":
			h.coding = value
			h.codings++
		case "connection":
			for option := range strings.SplitSeq(value, ",") {
				option = trimBlanks(option)
				h.close = h.close || equalFold(option, "close")
				h.keepAlive = h.keepAlive || equalFold(option, "keep-alive")
				h.upgrading = h.upgrading || equalFold(option, "upgrade")
			}
		case "proxy-connection":
			h.close = h.close || listHas(value, "close")
		case "upgrade":
			if h.upgrade != "" {
				h.upgrade += ", "
			}
			h.upgrade += value
		}
		into.Add(name, value)
	}
	h.persistent = !h.close && (!h.http10 || h.keepAlive)
	return nil
}

// settleFraming picks the framing that the fields declare, if they leave no doubt of it.
func (h *head) settleFraming() error {
	switch {
	case h.codings == 0:
		if h.length > 0 {
			h.framing = byLength
		}
	case h.length >= 0:
		return errLengthAndChunked
	case h.http10:
		return errChunkedNotAllowed
	case h.codings > 1 || !equalFold(h.coding, "chunked"):
		return errCoding
	default:
		h.framing = byChunks
	}
	return nil
}

// parseRequest fills req with as much of block as can be understood.
func (h *head) parseRequest(block string, req *message.Request, opts *codec.Options) error {
	line, block := cutLine(block)
	method, line, _ := strings.Cut(line, " ")
	target, version, _ := strings.Cut(line, " ")
	if !isKnownMethod(method) && (!opts.HTTP1.AllowCustomMethods || !isToken(method)) {
		return errSyntax
	}
	req.Method = method
	if err := h.parseVersion(version); err != nil {
		return err
	}
	if h.http10 {
		req.Info.Protocol = message.HTTP10
	}
	if err := parseTarget(target, req, opts.HTTP1.AllowAbsoluteURL); err != nil {
		return err
	}
	if err := h.parseFields(block, &req.Header, opts.MaxHeaderCount); err != nil {
		return err
	}
	if h.hosts > 1 || !consistsOf(h.host, inHost) {
		return errAuthority
	}
	if req.Authority == "" {
		req.Authority = h.host
	}
	if h.http10 && !opts.HTTP1.AcceptHTTP10 {
		return errLowVersion
	}
	if h.http10 && req.Authority == "" {
		req.Authority = opts.HTTP1.DefaultHostFor10
	}
	if h.upgrade != "" && opts.HTTP1.IgnoresUpgrade != nil {
		h.dropUpgrades(&req.Header, opts.HTTP1.IgnoresUpgrade)
	}
	return h.frameRequest(req)
}

// dropUpgrades takes the ignored protocols out of an offer, and with the last one the offer itself.
func (h *head) dropUpgrades(header *message.Header, ignored func(protocol string) bool) {
	if h.upgrade = dropTokens(header, "upgrade", ignored); h.upgrade == "" {
		dropTokens(header, "connection", func(option string) bool { return equalFold(option, "upgrade") })
	}
}

// dropTokens returns what is left of the list under name.
func dropTokens(header *message.Header, name string, drop func(string) bool) string {
	rest := strings.Join(slices.DeleteFunc(slices.Collect(header.Tokens(name)), drop), ",")
	if header.Del(name); rest != "" {
		header.Add(name, rest)
	}
	return rest
}

func (h *head) frameRequest(req *message.Request) error {
	if err := h.settleFraming(); err != nil {
		return err
	}
	switch {
	case req.Method == "CONNECT" && h.framing == byChunks:
		return errCoding
	case req.Method == "CONNECT" && h.framing == byLength:
		return errBodyDisallowed
	case req.Method == "CONNECT":
		h.framing = byClose
	// An h2c or TLS tunnel would carry requests that no filter sees. Both are mere offers.
	case h.upgrading && h.upgrade != "" && h.framing == noBody && !h.http10 && !listHas(h.upgrade, "h2c") && !strings.HasPrefix(h.upgrade, "TLS/"):
		h.framing, req.Upgrade = byClose, h.upgrade
	default:
		req.ContentLength = h.length
	}
	return nil
}

func parseTarget(target string, req *message.Request, allowAbsolute bool) error {
	switch {
	case target == "" || !consistsOf(target, inTarget):
		return errSyntax
	case req.Method == "CONNECT":
		if !isHostAndPort(target) {
			return errURL
		}
		req.Authority = target
	case target[0] == '/' || (target == "*" && req.Method == "OPTIONS"):
		req.Path = target
	case !allowAbsolute:
		return errAbsoluteURL
	default:
		return parseAbsoluteTarget(target, req)
	}
	return nil
}

func isHostAndPort(target string) bool {
	colon := strings.LastIndexByte(target, ':')
	if colon <= 0 || !consistsOf(target, inHost) {
		return false
	}
	_, err := strconv.ParseUint(target[colon+1:], 10, 16)
	return err == nil
}

func parseAbsoluteTarget(target string, req *message.Request) error {
	scheme, authority, ok := strings.Cut(target, "://")
	path := "/"
	if end := strings.IndexAny(authority, "/?"); end >= 0 {
		authority, path = authority[:end], authority[end:]
	}
	switch {
	case !ok || authority == "" || !consistsOf(authority, inHost):
		return errURL
	case equalFold(scheme, "http"):
		req.Scheme = "http"
	case equalFold(scheme, "https"):
		req.Scheme = "https"
	default:
		return errScheme
	}
	if path[0] == '?' {
		path = "/" + path
	}
	req.Authority, req.Path = authority, path
	return nil
}

// parseResponse fills resp from block, the head of an answer to req.
func (h *head) parseResponse(block string, req *message.Request, resp *message.Response, maxCount int) error {
	line, block := cutLine(block)
	version, line, _ := strings.Cut(line, " ")
	code, reason, _ := strings.Cut(line, " ")
	if err := h.parseVersion(version); err != nil {
		return err
	}
	status, err := strconv.ParseUint(code, 10, 16)
	if err != nil || len(code) != 3 || status < 100 || !codec.IsFieldValue(reason) {
		return errSyntax
	}
	resp.Status = int(status)
	if err := h.parseFields(block, &resp.Header, maxCount); err != nil {
		return err
	}
	return h.frameResponse(req, resp)
}

func (h *head) frameResponse(req *message.Request, resp *message.Response) error {
	if req.Method == "CONNECT" && req.AcceptsTunnel(resp.Status) {
		h.framing = byClose // whatever its fields say
		return nil
	}
	if err := h.settleFraming(); err != nil {
		return err
	}
	neverHasBody := resp.Status < 200 || resp.Status == 204
	switch {
	case neverHasBody && h.framing == byChunks:
		return errChunkedNotAllowed
	case neverHasBody && h.framing == byLength:
		return errLengthNotAllowed
	case resp.Status == 101:
		if req.Upgrade == "" || (h.upgrade != "" && !listHas(req.Upgrade, h.upgrade)) {
			return errUnaskedUpgrade
		}
		h.framing = byClose
	case neverHasBody:
	case req.Method == "HEAD" || resp.Status == 304:
		h.framing, resp.ContentLength = noBody, h.length
	case h.framing == noBody && h.length < 0:
		h.framing = byClose
	default:
		resp.ContentLength = h.length
	}
	return nil
}

// parseTrailer returns nil if block holds no field that may be passed on.
func parseTrailer(block string, maxCount int) (*message.Header, error) {
	var trailer *message.Header
	for count := 0; block != crlf; count++ {
		if count == maxCount {
			return nil, errTooMany
		}
		var line string
		line, block = cutLine(block)
		name, value, err := parseField(line)
		if err != nil {
			return nil, err
		}
		if codec.IsFramingField(name) {
			continue
		}
		if trailer == nil {
			trailer = new(message.Header)
		}
		trailer.Add(name, value)
	}
	return trailer, nil
}
