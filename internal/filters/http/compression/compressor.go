package compression

import (
	"cmp"
	"slices"
	"strconv"
	"strings"

	compressorv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/http/compressor/v3"

	"github.com/sendling/sendling/internal/bodyedit"
	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/extension"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/telemetry/stats"
)

type compressor struct {
	name, id    string
	all         *compressors
	library     *library
	chooseFirst bool
	cfg         *compressorv3.Compressor_ResponseDirectionConfig
	// request is nil unless requests are compressed.
	request, response *direction

	keptForETag, noAccept, overshadowed *stats.Counter
	byReason                            [len(reasonCounters)]*stats.Counter
}

// onRoute is a compressor with a route's overrides.
type onRoute struct {
	*compressor
	library              *library
	enabled, hidesAccept bool
}

func (f *compressor) on(req *message.Request) onRoute {
	r := extension.PerRoute(req, f.name, routeOverrides{})
	responses := r.GetOverrides().GetResponseDirectionConfig()
	return onRoute{
		compressor:  f,
		library:     cmp.Or(r.library, f.library),
		enabled:     !r.GetDisabled() && (responses != nil || f.response.enabled.Load()),
		hidesAccept: compile.Bool(responses.GetRemoveAcceptEncodingHeader(), f.cfg.GetRemoveAcceptEncodingHeader()),
	}
}

// RoundTrip compresses the request, the response, or both.
func (f *compressor) RoundTrip(req *message.Request, next message.Handler) (*message.Response, error) {
	if req.IsTunnel() {
		return next.RoundTrip(req)
	}
	r := f.on(req)
	accepted, stated := req.Header.Joined("accept-encoding")
	if r.enabled && stated {
		f.offer(req.Info)
		if r.hidesAccept {
			req.Header.Del("accept-encoding")
		}
	}
	if f.request != nil && !extension.PerRoute(req, f.name, routeOverrides{}).GetDisabled() {
		r.compressRequest(req)
	}
	resp, err := next.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if r.mayCompress(resp) && resp.Body != nil && r.isChosen(req, resp, accepted, stated) {
		r.compressResponse(resp)
	} else {
		f.response.notCompressed.Inc()
	}
	return resp, nil
}

func (r onRoute) compressRequest(req *message.Request) {
	d := r.request
	if req.Body == nil || !d.enabled.Load() || !d.isLargeEnough(req.ContentLength) || !d.takesType(&req.Header) || req.Header.Has("content-encoding") {
		d.notCompressed.Inc()
		return
	}
	d.compressed.Inc()
	req.Header.Add("content-encoding", r.library.coding)
	bodyedit.SetLength(&req.ContentLength, &req.Header, message.UnknownLength)
	req.Body = r.library.compress(req.Body, d.bytes)
}

// mayCompress also marks the response as depending on Accept-Encoding, whatever this client accepts.
func (r onRoute) mayCompress(resp *message.Response) bool {
	if !r.enabled || forbidsChange(&resp.Header) || resp.Header.Has("content-encoding") {
		return false
	}
	var obstacle string
	switch {
	case !r.response.isLargeEnough(resp.ContentLength):
		obstacle = "ContentLengthTooSmall"
	case !r.response.takesType(&resp.Header):
		obstacle = "ContentTypeNotAllowed"
	case r.cfg.GetDisableOnEtagHeader() && !r.cfg.GetWeakenEtagOnCompress() && resp.Header.Has("etag"):
		r.keptForETag.Inc()
		obstacle = "EtagNotAllowed"
	// A range counts the bytes as they are.
	case resp.Status == 206 || slices.Contains(r.cfg.GetUncompressibleResponseCodes(), uint32(resp.Status)):
		obstacle = "StatusCodeNotAllowed"
	default:
		if !resp.Header.HasToken("vary", "accept-encoding") {
			resp.Header.Set("vary", strings.Join(append(slices.Collect(resp.Header.Values("vary")), "Accept-Encoding"), ", "))
		}
		return true
	}
	if resp.Body != nil {
		r.tell(resp, obstacle)
	}
	return false
}

func forbidsChange(header *message.Header) bool {
	return header.HasToken("cache-control", "no-transform")
}

func (r onRoute) tell(resp *message.Response, status string) {
	if r.cfg.GetStatusHeaderEnabled() {
		resp.Header.Add("x-envoy-compression-status", r.library.coding+";"+status)
	}
}

func (r onRoute) isChosen(req *message.Request, resp *message.Response, accepted string, stated bool) bool {
	if !stated {
		r.noAccept.Inc()
		return false
	}
	choice, why := choose(accepted, r.all.offers(req, resp))
	if why == named && choice != r.library.coding {
		r.overshadowed.Inc()
	} else {
		r.byReason[why].Inc()
	}
	return choice == r.library.coding
}

func (r onRoute) compressResponse(resp *message.Response) {
	status := "Compressed"
	if resp.ContentLength != message.UnknownLength {
		status += ";OriginalLength=" + strconv.FormatInt(resp.ContentLength, 10)
	}
	r.tell(resp, status)
	if tag, found := resp.Header.Lookup("etag"); found && !strings.HasPrefix(strings.ToUpper(tag), "W/") {
		if resp.Header.Del("etag"); r.cfg.GetWeakenEtagOnCompress() {
			resp.Header.Add("etag", "W/"+tag)
		}
	}
	r.response.compressed.Inc()
	resp.Header.Add("content-encoding", r.library.coding)
	bodyedit.SetLength(&resp.ContentLength, &resp.Header, message.UnknownLength)
	resp.Body = r.library.compress(resp.Body, r.response.bytes)
}
