package e2e

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"
)

const awsKeyID = "AKIDOFTHETEST"

var sigV4Header = regexp.MustCompile(`^AWS4-HMAC-SHA256 Credential=` + awsKeyID + `/(\d{8}/eu-west-1/(\w+)/aws4_request), SignedHeaders=(\S+), Signature=(\w+)$`)

func sigV4Encode(text, alsoKept string) (encoded string) {
	for _, c := range []byte(text) {
		if strings.IndexByte("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~"+alsoKept, c) >= 0 {
			encoded += string(c)
		} else {
			encoded += fmt.Sprintf("%%%02X", c)
		}
	}
	return encoded
}

func sigV4Path(r *http.Request, service string) string {
	if service == "s3" {
		return sigV4Encode(r.URL.Path, "/")
	}
	sent, _, _ := strings.Cut(r.RequestURI, "?")
	var kept []string
	for segment := range strings.SplitSeq(sent, "/") {
		if segment == ".." {
			kept = kept[:max(len(kept)-1, 0)]
		} else if segment != "." && segment != "" {
			kept = append(kept, sigV4Encode(segment, ""))
		}
	}
	if strings.HasSuffix(sent, "/") {
		kept = append(kept, "")
	}
	return "/" + strings.Join(kept, "/")
}

func sigV4Query(r *http.Request) string {
	var pairs []string
	for pair := range strings.FieldsFuncSeq(r.URL.RawQuery, func(c rune) bool { return c == '&' }) {
		name, value, _ := strings.Cut(pair, "=")
		name, _ = url.QueryUnescape(name)
		value, _ = url.QueryUnescape(value)
		pairs = append(pairs, sigV4Encode(name, "")+"\x00"+sigV4Encode(value, ""))
	}
	slices.Sort(pairs)
	return strings.ReplaceAll(strings.Join(pairs, "&"), "\x00", "=")
}

// checkSigV4 verifies a request as AWS does, with no code of its SDK.
func checkSigV4(r *http.Request, body []byte, secret string) error {
	parts := sigV4Header.FindStringSubmatch(strings.Join(r.Header.Values("Authorization"), ","))
	date, err := time.Parse("20060102T150405Z", r.Header.Get("X-Amz-Date"))
	if parts == nil || err != nil || time.Since(date).Abs() > 5*time.Minute || strings.Contains(strings.ToLower(r.URL.RawQuery), "x-amz-") {
		return errors.New("malformed, stale or signed twice")
	}
	scope, service, names := parts[1], parts[2], strings.Split(parts[3], ";")
	r.Header.Set("Host", r.Host)
	for name := range r.Header {
		if name = strings.ToLower(name); (name == "host" || strings.HasPrefix(name, "x-amz-")) && !slices.Contains(names, name) {
			return errors.New("not signed: " + name)
		}
	}
	var headers string
	for _, name := range names {
		headers += name + ":" + strings.Join(strings.Fields(strings.Join(r.Header.Values(name), ",")), " ") + "\n"
	}
	payload := fmt.Sprintf("%x", sha256.Sum256(body))
	if claimed := r.Header.Get("X-Amz-Content-Sha256"); service == "s3" && claimed != payload {
		if payload = claimed; !strings.Contains(claimed, "UNSIGNED-PAYLOAD") {
			return errors.New("wrong payload hash")
		}
	}
	canonical := strings.Join([]string{r.Method, sigV4Path(r, service), sigV4Query(r), headers, parts[3], payload}, "\n")
	toSign := fmt.Sprintf("AWS4-HMAC-SHA256\n%s\n%s\n%x", r.Header.Get("X-Amz-Date"), scope, sha256.Sum256([]byte(canonical)))
	key := []byte("AWS4" + secret)
	for _, step := range append(strings.Split(scope, "/"), toSign) {
		mac := hmac.New(sha256.New, key)
		mac.Write([]byte(step))
		key = mac.Sum(nil)
	}
	if fmt.Sprintf("%x", key) != parts[4] {
		return errors.New("wrong signature of " + canonical)
	}
	return nil
}

func TestAWSSignature(t *testing.T) {
	forEachPairing(t, func(t *testing.T, down, up protocol) {
		secret, session := newSecret(), newSecret()
		u := startUpstream(t, func(w http.ResponseWriter, r *http.Request) {
			body, _ := io.ReadAll(r.Body)
			if err := checkSigV4(r, body, secret); err != nil {
				http.Error(w, err.Error(), http.StatusForbidden)
				return
			}
			_, _ = fmt.Fprint(w, len(body), r.Header.Values("X-Amz-Security-Token"))
		})
		config := bootstrap{listeners: []listener{{}}, secrets: []string{
			staticToken("key", inline(secret)), staticToken("id", inline(awsKeyID)), staticToken("session", inline(session)),
		}}
		for _, service := range []string{"s3", "sqs"} {
			api := u.cluster(up)
			api.name, api.filters = service, []string{
				ownInjector("secret: {name: key}, aws: {access_key_id: {name: id}, session_token: {name: session}, region: eu-west-1, service: " + service + "}"),
				ownInjector("secret: {name: id}, header: {name: x-amz-added-later}"),
			}
			config.clusters = append(config.clusters, api)
			config.listeners[0].routes = append(config.listeners[0].routes,
				fmt.Sprintf("{match: {prefix: /%s/}, route: {cluster: %[1]s, prefix_rewrite: /, host_rewrite_literal: 'aws.test:443'}}", service))
		}
		c := startProxy(t, config.String()).client(down)
		put := func(path, body string, headers ...string) reply {
			return c.do(c.request("PUT", path, io.MultiReader(strings.NewReader(body)), headers...))
		}
		signed := func(size int) string { return fmt.Sprintf("%d [%s]", size, blanked(session)) }
		const hash = "X-Amz-Content-Sha256"
		for _, service := range []string{"/s3", "/sqs"} {
			for _, path := range []string{"/", "//a/./b/../c%20d/", "/a%2Fb+$=%7e%C3%A9?b=2&a-b=%2f&a=z&a=y;x&flag&s=a+b"} {
				c.get(service+path).want(t, 200, signed(0))
				wantEqual(t, "target", u.last(t).RequestURI, path)
			}
			put(service+"/k?X-Amz-Signature=1&a=1&x-amz-%63redential=2", "hello", "Authorization", "theirs", "X-Amz-Date", "20150830T123600Z",
				"X-Amz-Security-Token", "theirs", "X-Amz-Meta-A", "a   b", "X-Amz-Meta-A", "c", "Content-Type", "text/plain").want(t, 200, signed(5))
			wantEqual(t, "target", u.last(t).RequestURI, "/k?a=1")
			for _, claimed := range []string{"", fmt.Sprintf("%x", sha256.Sum256([]byte("hello"))), "STREAMING-UNSIGNED-PAYLOAD-TRAILER"} {
				put(service+"/k", "hello", hash, claimed).want(t, 200, signed(5))
				if service == "/s3" {
					wantEqual(t, "payload", u.last(t).Header.Get(hash), cmp.Or(claimed, "UNSIGNED-PAYLOAD"))
				}
			}
		}
		large := strings.Repeat("x", 1<<20+1)
		put("/s3/k", large).want(t, 200, signed(len(large)))

		before := len(u.seen())
		wantRefusalSaying(t, put("/sqs/", large), 413, "per_connection_buffer_limit_bytes")
		wantRefusalSaying(t, put("/s3/k", "", hash, "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"), 400, "chunked signing")
		wantRefusalSaying(t, put("/s3/k", "", hash, "nonsense"), 400, "must be a SHA-256")
		wantRefusalSaying(t, c.get("/s3/k?AWSAccessKeyId=theirs"), 400, "Version 2")
		wantRefusalSaying(t, c.get("/s3/k?a=%zz"), 400, "well-formed")
		wantEqual(t, "refused requests forwarded", len(u.seen()), before)
	})
}
