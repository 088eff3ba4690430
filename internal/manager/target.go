package manager

import (
	"strconv"
	"strings"

	hcmv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/filters/network/http_connection_manager/v3"

	"github.com/sendling/sendling/internal/compile"
	"github.com/sendling/sendling/internal/message"
	"github.com/sendling/sendling/internal/runtimekeys"
	"github.com/sendling/sendling/internal/urlpath"
)

// targetRules say how a request's host and path are cleaned before anything reads them.
type targetRules struct {
	escapedSlashes             hcmv3.HttpConnectionManager_PathWithEscapedSlashesAction
	canonicalise, mergeSlashes bool
	// rejectsFragment is false under Istio's bootstrap, which has a fragment dropped instead.
	rejectsFragment runtimekeys.BoolValue

	stripAnyPort, stripMatchingPort, stripTrailingDot bool
}

func compileTargetRules(s compile.Scope, cfg *hcmv3.HttpConnectionManager) targetRules {
	if cfg.GetStripAnyHostPort() && cfg.GetStripMatchingHostPort() {
		s.Field("strip_any_host_port").Fail("strip_matching_host_port is set too", "keep one of the two")
	}
	return targetRules{
		escapedSlashes:    cfg.GetPathWithEscapedSlashesAction(),
		canonicalise:      cfg.GetNormalizePath().GetValue(),
		mergeSlashes:      cfg.GetMergeSlashes(),
		rejectsFragment:   runtimekeys.Bool(s, runtimekeys.RejectFragmentKey, true),
		stripAnyPort:      cfg.GetStripAnyHostPort(),
		stripMatchingPort: cfg.GetStripMatchingHostPort(),
		stripTrailingDot:  cfg.GetStripTrailingHostDot(),
	}
}

// normalise returns the reply to a request that cannot go on, or nil.
func (r *targetRules) normalise(req *message.Request, localPort uint16) *message.Response {
	switch {
	case req.Authority == "":
		return message.LocalReply(req, 400, "", "missing_host_header")
	case req.Method == "CONNECT" && req.Path == "":
		// The port is where the tunnel goes, so it stays.
		return nil
	case req.Path == "":
		return message.LocalReply(req, 404, "", "missing_path_rejected")
	case req.Path[0] != '/':
		return message.LocalReply(req, 404, "", "absolute_path_rejected")
	}
	if r.stripAnyPort || r.stripMatchingPort || r.stripTrailingDot {
		req.Authority = r.normaliseHost(req.Authority, localPort)
	}
	return r.normalisePath(req)
}

func (r *targetRules) normaliseHost(authority string, localPort uint16) string {
	host, port := authority, ""
	if colon := strings.LastIndexByte(authority, ':'); colon > strings.LastIndexByte(authority, ']') {
		host, port = authority[:colon], authority[colon:]
		if number, err := strconv.ParseUint(port[1:], 10, 32); err == nil &&
			(r.stripAnyPort || r.stripMatchingPort && number == uint64(localPort)) {
			port = ""
		}
	}
	if r.stripTrailingDot {
		host = strings.TrimSuffix(host, ".")
	}
	return host + port
}

func (r *targetRules) normalisePath(req *message.Request) *message.Response {
	const details = "path_normalization_failed"
	if fragment := strings.IndexByte(req.Path, '#'); fragment >= 0 {
		if r.rejectsFragment.Load() {
			return message.LocalReply(req, 400, "", details)
		}
		req.Path = req.Path[:fragment]
	}
	original, _ := req.SplitPath()
	path, redirect := original, false
	if r.escapedSlashes > hcmv3.HttpConnectionManager_KEEP_UNCHANGED {
		if path = unescapeSlashes(path); path != original {
			redirect = r.escapedSlashes == hcmv3.HttpConnectionManager_UNESCAPE_AND_REDIRECT
			// A gRPC client follows no redirect.
			if r.escapedSlashes == hcmv3.HttpConnectionManager_REJECT_REQUEST || redirect && req.IsGRPC() {
				return message.LocalReply(req, 400, "", details)
			}
		}
	}
	if r.canonicalise {
		var ok bool
		if path, ok = canonicalPath(path); !ok {
			return message.LocalReply(req, 400, "", details)
		}
	}
	if r.mergeSlashes {
		path = urlpath.MergeSlashes(path)
	}
	if path != original {
		req.Path = path + req.Path[len(original):]
	}
	if !redirect {
		return nil
	}
	// A browser would take what follows two slashes for another host.
	if strings.HasPrefix(path, "//") || strings.HasPrefix(path, `/\`) {
		return message.LocalReply(req, 400, "", details)
	}
	resp := message.LocalReply(req, 307, "", details)
	resp.Header.Add("location", req.Path)
	return resp
}
