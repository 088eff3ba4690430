package setfilterstate

import "github.com/sendling/sendling/internal/extension"

// Extension registers the filter.
func Extension() extension.Extension { return extension.Extension{} }
